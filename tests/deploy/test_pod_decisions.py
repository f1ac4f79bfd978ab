import pytest

from rollpool import RollpoolError
from rollpool.pool_manager.core import pods
from rollpool.pool_manager.core.nodes import DEAD_AFTER_S
from rollpool.pool_manager.core.state import Kubernetes
from tests.deploy.with_pods import WithPods
from tests.pool_manager.cluster import DRAINING, FAILED, FULL, PENDING, READY, STARTING

UNSCHEDULABLE = "Unschedulable: 0/2 nodes are available"


@pytest.fixture
def cluster():
    return WithPods()


def test_later_pods_wait_for_the_first_ones_product_and_are_pinned_to_it(cluster):
    job = cluster.create("job", sampler_replicas=3, gpus_per_replica=2)
    (first,) = cluster.orders.create
    assert (first.product, first.gpus) == ("", 2)
    cluster.see(first.name, trouble=UNSCHEDULABLE)
    assert cluster.orders.create == []
    assert f"waits for pod {first.name}" in cluster.reason(job)
    cluster.see(first.name, trouble="", node="gpu-1", product="A100")
    assert [order.product for order in cluster.orders.create] == ["A100", "A100"]


def test_a_pool_that_mixes_products_gets_all_its_pods_at_once(cluster):
    job = cluster.create("job", sampler_replicas=3, mix_gpu_products=True)
    cluster.schedule()
    assert [order.product for order in cluster.orders.create] == ["", ""]
    assert cluster.pool(job).gpu_product == ""


def test_a_node_that_is_labelled_late_moves_the_pin(cluster):
    cluster.create("job", sampler_replicas=2)
    first = cluster.schedule(pods.UNLABELLED)
    assert [order.product for order in cluster.orders.create] == [pods.UNLABELLED]
    cluster.see(first, product="H100")
    assert [order.product for order in cluster.orders.create] == ["H100"]


@pytest.mark.parametrize(
    ("seen", "state", "reason"),
    [
        (None, PENDING, "its pod is being created"),
        ({}, PENDING, "not scheduled yet"),
        ({"trouble": UNSCHEDULABLE}, PENDING, UNSCHEDULABLE),
        ({"node": "gpu-1", "product": "H100"}, STARTING, "agent has not registered"),
        ({"node": "gpu-1", "product": "H100", "trouble": "ErrImagePull"}, FAILED, "ErrImagePull"),
    ],
)
def test_a_replica_says_how_far_its_pod_is(cluster, seen, state, reason):
    job = cluster.create("job")
    if seen is not None:
        cluster.see(cluster.orders.create[0].name, **seen)
    assert cluster.states(job) == [state]
    assert reason in cluster.reason(job)


def test_node_agents_come_first_and_their_product_pins_the_pods(cluster):
    cluster.node("bare", ["NVIDIA H100 80GB HBM3"])
    job = cluster.create("job", sampler_replicas=2)
    assert cluster.places(job) == ["bare:0", ""]
    assert [order.product for order in cluster.orders.create] == ["NVIDIA-H100-80GB-HBM3"]


def test_a_node_agent_of_the_same_product_takes_over_from_an_unschedulable_pod(cluster):
    job = cluster.create("job", sampler_replicas=2)
    cluster.schedule("NVIDIA-H100")
    stuck = cluster.orders.create[0].name
    cluster.see(stuck, trouble=UNSCHEDULABLE)
    cluster.node("old", ["NVIDIA A100"])
    assert cluster.orders.delete == []
    cluster.node("bare", ["NVIDIA H100"])
    assert (cluster.places(job), cluster.orders.delete) == (["", "bare:0"], [stuck])


@pytest.mark.parametrize(("product", "kept"), [("H100", True), ("A100", False)])
def test_a_first_pod_is_replaced_if_a_node_agent_has_pinned_another_product(cluster, product, kept):
    cluster.create("job", sampler_replicas=2)
    first = cluster.orders.create[0].name
    cluster.node("bare", ["H100"])
    cluster.see(first, node="gpu-1", product=product)
    assert cluster.orders.delete == ([] if kept else [first])


def test_a_pods_agent_serves_its_own_replica_and_no_other(cluster):
    job = cluster.create("job", FULL)
    agent = cluster.serve(cluster.schedule())
    assert cluster.states(job) == [READY]
    other = cluster.create("other", FULL)
    cluster.delete(job)
    assert cluster.orders.delete == []  # its engine still runs
    agent.run()
    assert (cluster.orders.delete, cluster.places(other)) == ([agent.name], [""])
    agent.hang_up()
    assert cluster.state.nodes == {}


def test_a_surplus_pod_goes_only_once_it_has_drained(cluster):
    job = cluster.create("job", FULL, sampler_replicas=2)
    busy = cluster.serve(cluster.schedule(), running_attempts=5)
    surplus = cluster.serve(cluster.schedule(), running_attempts=1)
    cluster.update(job, sampler_replicas=1)
    assert [agent.assignments[0].draining for agent in (busy, surplus)] == [False, True]
    assert cluster.orders.delete == []
    surplus.run(DRAINING)
    surplus.run()
    assert cluster.orders.delete == [surplus.name]


@pytest.mark.parametrize("how", ["deleted", "vanished", "silent"])
def test_a_lost_pod_is_replaced(cluster, how):
    cluster.create("job")
    agent = cluster.serve(cluster.schedule())
    if how == "deleted":
        cluster.see(agent.name, deleted=True)
    elif how == "vanished":
        cluster.pods.clear()
    else:
        agent.silent = True
    cluster.wait(DEAD_AFTER_S)
    (order,) = cluster.orders.create
    assert (order.name != agent.name, order.product) == (True, "H100")
    assert cluster.orders.delete == [agent.name] * (how == "silent")


def test_a_crashing_pod_is_kept_with_its_reason_and_serves_again(cluster):
    job = cluster.create("job")
    name = cluster.schedule()
    cluster.serve(name).hang_up()
    cluster.see(name, trouble="CrashLoopBackOff: OOMKilled")
    cluster.wait(DEAD_AFTER_S)
    assert "OOMKilled" in cluster.reason(job)
    assert cluster.orders == pods.Orders()
    cluster.see(name, trouble="")
    cluster.serve(name)
    assert cluster.states(job) == [READY]


def test_a_pod_that_its_kubelet_refuses_is_replaced_after_a_pause(cluster):
    cluster.create("job")
    name = cluster.schedule()
    cluster.see(name, trouble="UnexpectedAdmissionError", ended=True)
    assert cluster.orders == pods.Orders()
    cluster.wait(pods.ENDED_KEPT_S)
    assert (len(cluster.orders.create), cluster.orders.delete) == (1, [name])


def test_a_new_leader_orders_nothing_until_it_has_listed_and_then_keeps_the_pods(cluster):
    job = cluster.create("job", sampler_replicas=2)
    cluster.serve(cluster.schedule())
    cluster.schedule()
    cluster.see("orphan")
    before = [each.replica_id for each in cluster.pool(job).replicas]
    state = cluster.state
    cluster.state = state.restore(state.records(), state.config, state.random, cluster.now)
    cluster.state.kubernetes = Kubernetes()
    cluster.reconcile()
    assert cluster.orders == pods.Orders()
    cluster.state.kubernetes.pods = cluster.pods
    cluster.reconcile()
    assert cluster.orders == pods.Orders(delete=["orphan"])
    assert [each.replica_id for each in cluster.pool(job).replicas] == before


def test_colocate_is_refused_on_a_pod_and_works_on_a_node_agent(cluster):
    cluster.create("job")
    pod = cluster.serve(cluster.schedule())
    for node in (pod.name, "gpu-1"):
        with pytest.raises(RollpoolError, match="colocate needs a node agent"):
            cluster.create("beside", FULL, colocate={"node": node, "devices": [0]})
    cluster.node("bare", 1, role="trainer")
    job = cluster.create("beside", FULL, colocate={"node": "bare", "devices": [0]})
    assert cluster.places(job) == ["bare:0"]
