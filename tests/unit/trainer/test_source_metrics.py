"""The metrics of each of the data's sources, in metrics.jsonl and in Prometheus."""

from prometheus_client import CollectorRegistry

from rollmesh_trainer.monitoring.prometheus import TrainerMetrics
from rollmesh_trainer.monitoring.source_metrics import metrics_by_source


def test_each_source_has_metrics_of_its_own():
    def group(source, *rewards):
        reasons = ["length", "stop"]
        return [
            {"source": source, "reward": reward, "finish_reason": reason}
            for reward, reason in zip(rewards, reasons, strict=True)
        ]

    record = metrics_by_source([group("a", 1, 0), group("b", None, None), group("a", 1, 1)])
    assert {key: value for key, value in record.items() if key.startswith("source/a/")} == {
        "source/a/reward": 0.75,
        "source/a/groups": 2,
        "source/a/flat_fraction": 0.5,
        "source/a/truncated_fraction": 0.5,
    }
    assert record["source/b/reward"] is None
    assert metrics_by_source([group("", 1, 0)]) == {}

    registry = CollectorRegistry()
    metrics = TrainerMetrics(registry)
    for each in (record, metrics_by_source([group("b", 0, 1)])):
        metrics.record_step(each | {"trained_tokens": 1}, [])
    for source, reward, groups in (("a", 0.75, 0), ("b", 0.5, 1)):
        labels = {"source": source}
        assert registry.get_sample_value("rollmesh_source_reward_mean", labels) == reward
        assert registry.get_sample_value("rollmesh_source_groups", labels) == groups
