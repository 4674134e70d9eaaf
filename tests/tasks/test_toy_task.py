"""A whole task in one file outside the package: it learns how flat a shape is."""

import numpy as np
import pytest
import torch
from torch import nn

from strumamba_dist.data.augment import Augmentation
from strumamba_dist.inference.point_model import PointModel
from strumamba_dist.inference.scores import Scores
from strumamba_dist.jobs.config import JobConfig
from strumamba_dist.jobs.training import train
from strumamba_dist.model.encoder import Encoder, pool_tokens
from strumamba_dist.tasks.settings import FinetuneSettings
from strumamba_dist.tasks.task import Task
from tests.inference.models import saved, untrained
from tests.support import logged


class FlatnessNetwork(Encoder):
    def __init__(self, card):
        super().__init__(card.encoder)
        self.head = nn.Linear(2 * card.encoder.width, 1)


class FlatnessModel(PointModel):
    network = staticmethod(FlatnessNetwork)

    def flatness(self, clouds):
        return self.encoder.head(torch.from_numpy(self.embed(clouds)))[:, 0].detach().numpy()


class FlatnessTask(Task):
    def __init__(self, settings, splits):
        super().__init__()
        self.card, self.test = settings.card(splits), splits.test
        self.augmentation = Augmentation(settings.augment, normalize=True)
        self.encoder, self.power = FlatnessNetwork(self.card), settings.power

    def forward(self, batch):
        points = self.augmentation(batch["points"], batch["seeds"])
        guess = self.encoder.head(pool_tokens(self.encoder(self.encoder.tokenize(points)).tokens))
        return {"loss": (guess[:, 0] - points[..., 2].std(1)).abs() ** self.power}

    def evaluate(self, context):
        model = FlatnessModel(self.encoder, self.card, bf16=False)
        guesses = context.ranks.map_clouds(model.flatness, self.test)
        return Scores({"mean_flatness": float(guesses.mean())})

    def exported(self):
        return self.encoder, self.card


class FlatnessSettings(FinetuneSettings):
    name = "flatness"
    power: int = 2

    def build(self, splits):
        return FlatnessTask(self, splits)


def test_a_task_from_outside_trains_resumes_is_registered_and_loads(shapes, tmp_path, capsys):
    task = FlatnessSettings(encoder=saved(untrained("pretrain"), tmp_path / "encoder"), power=1)
    keys = {"data": str(shapes), "out": str(tmp_path / "run"), "batch": 8, "device": "cpu"}
    keys |= {"optimizer": {"lr": 0.01}, "log": {"every": 1}, "bf16": False}
    train(JobConfig(task=task, steps=2, launcher="process", **keys))
    result = train(JobConfig(task=task, steps=40, **keys))
    assert "Resuming from step 2" in capsys.readouterr().out
    assert result["model_uri"].startswith("models:/finetuned/")
    losses = list(logged(tmp_path / "run").values())
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) / 2

    model = FlatnessModel.from_folder(str(tmp_path / "run" / "model"), "cpu", bf16=False)
    clouds = map(np.load, sorted((shapes.parent / "files" / "test").rglob("*.npy")))
    assert model.card.task == "flatness"
    assert model.flatness(clouds).mean() == pytest.approx(result["mean_flatness"], abs=0.01)
