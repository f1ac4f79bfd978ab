import asyncio

from rollpool.agent.weights import checks


async def test_a_long_check_does_not_let_the_table_outgrow_its_bound(monkeypatch):
    async def quick():
        return checks.NO_FOLDER

    monkeypatch.setattr(checks, "MAX_REMEMBERED", 3)
    ended = asyncio.Queue()
    table = checks.Checks(ended.put_nowait)
    table.begin("long", "", asyncio.Event().wait)
    for name in "abcde":
        table.begin(name, "", quick)
        await ended.get()
    assert [name for name in ("long", *"abcde") if name in table] == ["long", "d", "e"]
    table.running[0].cancel()
