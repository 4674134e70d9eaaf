"""Job settings as the workloads that benchmarks and experiments measure."""

from typing import TYPE_CHECKING, Any

from strumamba_dist.jobs.finetune import FinetuneConfig
from strumamba_dist.jobs.pretrain import PretrainConfig

if TYPE_CHECKING:
    from strumamba_dist.bench.workload import Workload


def workload(name: str, config: PretrainConfig | FinetuneConfig) -> "Workload":
    from strumamba_dist.bench.workload import Workload

    samples = config.training_samples()

    def build_task(model: Any) -> Any:
        return config.model_copy(update={"model": model}).build_task(samples)

    return Workload(name, config, config.model, samples, build_task)
