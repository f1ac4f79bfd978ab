"""`python -m rollpool.engine local|sim MODEL [flags]`. The port opens once the model is loaded."""

import gc
import logging
import sys

import uvloop

from rollpool.common.weights.tensor_file import DamagedWeights
from rollpool.engine import server
from rollpool.engine.engine import Engine
from rollpool.engine.settings import EngineSettings, parse

# Every token allocates a list, and none is in a cycle, so frequent collections find nothing.
GC_THRESHOLD_OBJECTS = 100_000


async def run(settings: EngineSettings) -> None:
    # Each back end is imported only when chosen, so that `sim` never waits for torch.
    if settings.backend == "sim":
        from rollpool.engine.sim.backend import SimBackend
        from rollpool.engine.sim.routes import SimRoutes

        sim = SimBackend(settings)
        await sim.start()
        engine = Engine(settings, sim)
        app = server.application(engine)
        SimRoutes(engine, sim).attach(app)
    else:
        from rollpool.engine.local.backend import LocalBackend

        engine = Engine(settings, LocalBackend(settings))
        app = server.application(engine)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD_OBJECTS)
    await server.serve(engine, app)


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    server.log.setLevel(logging.INFO)
    try:
        uvloop.run(run(parse()))
    except ModuleNotFoundError as error:
        sys.exit(f"{type(error).__name__}: {error}. The local engine needs `rollpool[local]`.")
    except (DamagedWeights, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
