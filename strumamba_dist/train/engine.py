"""A task under DeepSpeed.

The engine sees two flat parameters, the weights that decay and those that do not. It partitions,
reduces and steps them as its ZeRO stage says. The task computes on a working copy at fixed
addresses, so its whole pass replays as one CUDA graph and its teacher always reads full weights.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from strumamba_dist.model.acceleration import GraphReplay, Tensors, compile_regions
from strumamba_dist.model.checks import Usage, check_kernels_once
from strumamba_dist.model.encoder import BlockStack
from strumamba_dist.ops.backend import supports_bfloat16
from strumamba_dist.tasks.task import Task
from strumamba_dist.train.config import TrainingConfig
from strumamba_dist.train.deepspeed_import import deepspeed, require_accelerator
from strumamba_dist.train.first_step import CheckedPass
from strumamba_dist.train.gradients import FlatParameters, GradientPass, group_by_decay

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class StepOutcome:
    metrics: dict[str, float]  # means over the global batch
    skipped: bool  # on all ranks, for a non-finite loss or gradient on any
    stop: bool  # some rank was asked to stop
    blamed: Tensor  # (this rank's batch,) bool: the samples that caused the skip
    finished_at: float  # by `time.perf_counter`


class Engine:
    def __init__(self, task: Task, config: TrainingConfig, device: torch.device) -> None:
        require_accelerator(device.type)
        self._accumulation = config.accumulation
        on_gpu = device.type == "cuda"
        groups = group_by_decay(task.to(device), dist.get_world_size())
        self._groups = list(groups.values())
        for module in task.modules():
            if isinstance(module, BlockStack):
                module.recompute_activations = config.recompute_activations
        # The compiler would unroll the definition's loop over the tokens.
        worth_compiling = on_gpu and config.kernels != "torch"
        compiled = worth_compiling if config.compile == "auto" else config.compile
        if compiled:
            compile_regions(task)
        if on_gpu:
            # Or compiled backward passes run under autocast, even those of float32 layers.
            torch._functorch.config.backward_pass_autocast = "off"
        bf16 = supports_bfloat16(device) if config.bf16 == "auto" else config.bf16
        self._pass = GradientPass(task, self._groups, bf16=bf16)
        model = task.exported()[1].encoder
        check_kernels_once(device, Usage.of(model, bf16=bf16, gradients=True))
        run_pass = CheckedPass(
            GraphReplay(self._pass) if on_gpu and config.cuda_graphs else self._pass,
            self._pass,
            self._groups,
            bf16=bf16,
            compiled=compiled,
            subject=(task, model, config.kernels, config.recompute_activations),
        )

        self._module = _FlatModule(task, self._groups, run_pass)
        self._adam = torch.optim.AdamW(
            [
                {"params": [flat], "weight_decay": config.optimizer.weight_decay * decays}
                for flat, decays in zip(self._module.parameters(), groups, strict=True)
            ],
            fused=True,
        )
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed picks its GPU by this
        # DeepSpeed would make its own group, with the default timeout, and keep it for later jobs.
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
        self._engine, *_ = deepspeed.initialize(
            model=self._module,
            optimizer=self._adam,
            config=_deepspeed_config(config, sum(len(group.values) for group in self._groups)),
            dist_init_required=False,
        )

    def step(self, batch: Tensors, lr: float, *, stop: bool = False) -> Callable[[], StepOutcome]:
        """Queue one optimizer step. Only calling the result waits for the device."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        chunks = {name: tensor.chunk(self._accumulation) for name, tensor in batch.items()}
        rows = []
        for index in range(self._accumulation):
            loss = self._engine({name: parts[index] for name, parts in chunks.items()}, index == 0)
            rows.append(self._module.rows)
            self._engine.backward(loss)
            if index + 1 < self._accumulation:
                self._engine.step()
        samples = torch.cat(rows, 1)
        totals = torch.cat([samples.mean(1), samples.new_full((1,), float(stop))])
        dist.all_reduce(totals)
        # Fused AdamW skips the update on the device when this is one.
        self._adam.found_inf = (totals[-2] > 0).float()  # type: ignore[attr-defined]
        self._engine.step()
        return self._read_later(totals / dist.get_world_size(), samples[-1])

    def sync_weights(self) -> None:
        """Bring the task's weights up to the last step. All ranks must call it."""
        with deepspeed.zero.GatheredParameters(list(self._module.parameters())):
            self._module.refresh_working_copy()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Adam's whole state by parameter name, whatever the stage. All ranks must call it."""
        tensors = {}
        for group, partition in zip(self._groups, self._partitions(), strict=True):
            state = self._adam.state.get(partition, {})  # empty until a step is applied
            tensors["step"] = state.get("step", torch.zeros(()))
            for moment in _MOMENTS:
                flat = state.get(moment, torch.zeros_like(partition))
                if len(flat) < len(group.values):
                    own, flat = flat, torch.empty_like(group.values)
                    dist.all_gather(list(flat.chunk(dist.get_world_size())), own)
                tensors |= {f"{moment}/{name}": view for name, view in group.split(flat).items()}
        return tensors

    def load_optimizer_state(self, tensors: Mapping[str, Tensor]) -> None:
        for group, partition in zip(self._groups, self._partitions(), strict=True):
            state = {"step": tensors["step"].to(partition.device, copy=True)}
            for moment in _MOMENTS:
                flat = group.join({name: tensors[f"{moment}/{name}"] for name in group.parameters})
                pieces = flat.split(len(partition))
                state[moment] = pieces[dist.get_rank() % len(pieces)].clone()
            self._adam.state[partition] = state

    def close(self) -> None:
        """Remove DeepSpeed's gradient hooks, which would keep all its tensors for good."""
        self._engine.destroy()

    def _partitions(self) -> list[Tensor]:
        """What Adam steps on this rank: an equal, contiguous slice of each group, or all of it."""
        if self._engine.zero_optimization_stage() == 3:
            return self._engine.optimizer.fp32_partitioned_groups_flat
        return [group["params"][0] for group in self._adam.param_groups]

    def _read_later(self, means: Tensor, blamed: Tensor) -> Callable[[], StepOutcome]:
        on_host = torch.cat([means, blamed]).to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if means.is_cuda else None
        queued_at = time.perf_counter()

        def wait_for_all_ranks() -> StepOutcome:
            if copied is not None:
                copied.synchronize()
            finished_at = queued_at if copied is None else time.perf_counter()
            *values, skipped, stop = on_host[: len(means)].tolist()
            metrics = dict(zip(self._pass.metric_names, values, strict=True))
            blamed = on_host[len(means) :] > 0
            return StepOutcome(metrics, skipped > 0, stop > 0, blamed, finished_at)

        return wait_for_all_ranks


class _FlatModule(nn.Module):
    def __init__(
        self, task: Task, groups: Sequence[FlatParameters], run_pass: Callable[[Tensors], Tensor]
    ) -> None:
        super().__init__()
        # Only methods are kept: as a submodule the task would be partitioned too.
        self._begin_step, self._run_pass, self._groups = task.begin_step, run_pass, groups
        for index, group in enumerate(groups):
            self.register_parameter(f"group{index}", nn.Parameter(group.values.clone()))

    @torch.no_grad()
    def refresh_working_copy(self) -> None:
        for group, flat in zip(self._groups, self.parameters(), strict=True):
            group.values.copy_(flat)

    def forward(self, batch: Tensors, first_of_step: bool) -> Tensor:
        if first_of_step:
            self.refresh_working_copy()
            self._begin_step()
        self.rows = self._run_pass(batch).clone()
        return _HandOver.apply([group.gradients for group in self._groups], *self.parameters())


class _HandOver(torch.autograd.Function):
    """A stand-in loss whose gradients are those that the pass has already computed."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *flat: Tensor) -> Tensor:
        ctx.gradients = gradients
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale for gradient in ctx.gradients)


def _deepspeed_config(config: TrainingConfig, elements: int) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.zero,
        # The default buckets take 2 GB each, whatever the model's size.
        "reduce_bucket_size": elements,
        "allgather_bucket_size": elements,
        # All gradients arrive at once, so there is no computation to overlap with.
        "overlap_comm": False,
        "stage3_param_persistence_threshold": 0,
    }
    if config.zero in (1, 2) and not config.optimizer.clip:
        zero["compute_grad_norm"] = False  # it makes the host wait for the device
    return {
        "train_batch_size": config.batch,
        "gradient_accumulation_steps": config.accumulation,
        "gradient_clipping": config.optimizer.clip,
        "zero_optimization": zero,
        "timers": {"throughput": {"enabled": False}},
    }
