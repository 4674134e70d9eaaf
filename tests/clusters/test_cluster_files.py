"""The files for `ray up`. test_two_hosts.py runs the on-premises one."""

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import CHECKOUT


def read(name):
    return yaml.safe_load((CHECKOUT / "launch" / f"{name}.yaml").read_text())


@pytest.mark.parametrize("name", ["on-premises", "aws"])
def test_ray_accepts_the_file_and_adds_no_command_of_its_own(name):
    filled = prepare_config(read(name))
    validate_config(filled)
    own = read(name)
    assert filled["worker_setup_commands"] == own["setup_commands"]
    assert filled["head_setup_commands"] == own["setup_commands"] + own.get(
        "head_setup_commands", []
    )
    assert filled["head_start_ray_commands"] == own["head_start_ray_commands"]


def test_rays_schema_refuses_a_misspelt_key():
    config = read("aws")
    config["available_node_types"]["gpu"]["max_worker"] = 2
    with pytest.raises(jsonschema.ValidationError, match="max_worker"):
        validate_config(prepare_config(config))


def test_cloud_nodes_are_set_up_by_the_commands_that_are_tested_on_premises():
    cloud, tested = read("aws"), read("on-premises")
    for key in ("auth_mode", "file_mounts", "setup_commands", "worker_start_ray_commands"):
        assert cloud[key] == tested[key]
    assert cloud["head_start_ray_commands"] == [
        command.replace("RAY_enable_autoscaler_v2=0 ", "")
        for command in tested["head_start_ray_commands"]
    ]
