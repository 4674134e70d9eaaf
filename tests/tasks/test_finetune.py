import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from strumamba_dist.common.errors import UserError
from strumamba_dist.data.loader import training_batches
from strumamba_dist.inference.ranks import ALONE
from strumamba_dist.model.acceleration import compile_regions
from strumamba_dist.tasks import tasks_of
from strumamba_dist.tasks.segment.task import PartLoss
from strumamba_dist.tasks.splits import open_splits
from strumamba_dist.tasks.task import EvaluationContext
from tests.inference.models import ENCODER, untrained, write_parts


@pytest.fixture(scope="module")
def data(shapes, tmp_path_factory):
    return {"classify": str(shapes), "segment": str(write_parts(tmp_path_factory.mktemp("parts")))}


def task_and_batch(data, kind, validation=0, **settings):
    torch.manual_seed(0)
    splits = open_splits(data[kind], validation)
    keys = {"encoder": "none", "model": ENCODER, "head": {"width": 16}}
    task = tasks_of("finetune")[kind](**keys, **settings).build(splits)
    batch = next(training_batches(splits.train, seed=0, global_batch=6, points=64))
    return task, {name: torch.from_numpy(array) for name, array in batch.items()}


@pytest.mark.parametrize("kind", ["classify", "segment"])
def test_a_samples_loss_depends_on_its_seed_and_not_on_its_batch(data, kind):
    task, batch = task_and_batch(data, kind)
    losses = task(batch)["loss"]
    alone = task({name: tensor[4:5] for name, tensor in batch.items()})["loss"]
    torch.testing.assert_close(alone, losses[4:5])
    assert (task(batch | {"seeds": batch["seeds"] ^ 1})["loss"] != losses).all()
    losses.sum().backward()
    assert [name for name, p in task.encoder.head.named_parameters() if not p.grad.any()] == []


@pytest.mark.parametrize("kind", ["classify", "segment"])
def test_the_step_can_be_captured_and_compiled(data, kind):
    task, batch = task_and_batch(data, kind)
    expected = task(batch)["loss"]
    # Tracing fails where a value is read on the host, and fixes any choice that was made there.
    traced = make_fx(task)({name: tensor.roll(1, 0) for name, tensor in batch.items()})
    torch.testing.assert_close(traced(batch)["loss"], expected)
    for part in (task.encoder.head, task.loss):
        compile_regions(part, "eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(task(batch)["loss"], expected, atol=0.1, rtol=0)


def test_a_classifiers_input_is_standardised_once(data):
    task, batch = task_and_batch(data, "classify")
    task.begin_step()
    seen = []
    task.encoder.head.layers[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    task(batch)
    assert seen[0].mean(0).abs().mean() < 0.6 < seen[0].std(0).mean() < 1.4

    resumed, _ = task_and_batch(data, "classify")
    resumed.load_state_dict(task.state_dict())
    resumed.encoder.stack.token_norm.bias.data += 1
    resumed.begin_step()
    assert torch.equal(resumed.encoder.head.centre, task.encoder.head.centre)


def test_points_without_a_label_add_no_loss():
    logits = torch.tensor([[[0.0, 0], [9, 0]], [[1, 2], [3, 4]]])
    result = PartLoss()(logits, torch.tensor([[0, -1], [-1, -1]]))
    torch.testing.assert_close(result["loss"], torch.tensor([2.0, 1]).log())
    assert result["train_accuracy"].tolist() == [100, 0]


def test_the_encoder_loads_strictly_and_the_head_stays_fresh(data):
    task, _ = task_and_batch(data, "classify")
    head = task.encoder.head.output.weight.clone()
    tensors = untrained("segment", seed=5).encoder.state_dict()
    task.start_from(tensors, "source")
    name = "stack.blocks.1.log_decay"
    assert torch.equal(task.encoder.state_dict()[name], tensors[name])
    assert torch.equal(task.encoder.head.output.weight, head)
    for broken in (
        tensors | {name: torch.zeros(3)},
        {k: t for k, t in tensors.items() if k != name},
    ):
        with pytest.raises(UserError, match=name):
            task.start_from(broken, "source")


def test_the_best_weights_on_validation_are_exported_and_scored(data):
    task, batch = task_and_batch(data, "segment", validation=0.25, score_test="always")
    optimizer = torch.optim.Adam(task.encoder.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        task(batch)["loss"].mean().backward()
        optimizer.step()

    def evaluate(task, step, final):
        return task.evaluate(EvaluationContext(torch.device("cpu"), ALONE, step, final))

    good = evaluate(task, 1, final=False).metrics
    assert "miou_instance" not in good
    weights = task.encoder.head.output.weight.detach().clone()
    task.encoder.head.output.weight.data.neg_()
    resumed, _ = task_and_batch(data, "segment", validation=0.25, score_test="always")
    resumed.load_state_dict(task.state_dict())

    last = evaluate(resumed, 2, final=True).metrics
    assert last["validation_miou_instance"] < good["validation_miou_instance"]
    assert last["best_validation_step"] == 1
    assert last["miou_instance"] == good["current_test_miou_instance"]
    assert last["best_on_test_miou_instance"] > last["current_test_miou_instance"]
    assert torch.equal(resumed.exported()[0].head.output.weight, weights)
