"""The files that operators copy, checked offline. None of this has met a cloud."""

import shlex
import tomllib
from ipaddress import ip_network
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from deployments.app import engine_blueprint
from deployments.config import Config
from engine.config import StartupError

ROOT = Path(__file__).parents[2]


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def ray_service():
    _, service = yaml.safe_load_all((ROOT / "rayservice.yaml").read_text())
    return service["spec"]


def pod_specs():
    cluster = ray_service()["rayClusterConfig"]
    groups = cluster["headGroupSpec"], *cluster["workerGroupSpecs"]
    return [group["template"]["spec"] for group in groups]


def test_cluster_yaml_passes_the_launchers_validation():
    config = prepare_config(load("cluster.yaml"))
    validate_config(config)
    assert "GPU" not in config["available_node_types"][config["head_node_type"]]["resources"]


def test_every_node_has_an_image_and_port_8000_is_open_only_to_private_addresses():
    config = load("cluster.yaml")
    assert all(node["node_config"]["ImageId"] for node in config["available_node_types"].values())
    [rule] = config["provider"]["security_group"]["IpPermissions"]
    assert (
        rule["FromPort"] == rule["ToPort"] == load("serve.production.yaml")["http_options"]["port"]
    )
    networks = [ip_network(one["CidrIp"]) for one in rule["IpRanges"]]
    assert all(network.is_private for network in networks)
    assert any(ip_network("172.31.0.0/16").subnet_of(one) for one in networks), "the default VPC"


def test_kubernetes_sends_clients_only_to_pods_with_a_proxy_and_guards_rays_own_api():
    spec = ray_service()
    assert yaml.safe_load(spec["serveConfigV2"])["proxy_location"] == "EveryNode"
    assert spec["rayClusterConfig"]["authOptions"] == {"mode": "token"}
    assert spec["rayClusterDeletionDelaySeconds"] >= 600
    for pod in pod_specs():
        [container] = pod["containers"]
        assert "readinessProbe" not in container, "KubeRay's own is the one that checks the proxy"
        [mount] = container["volumeMounts"]
        assert f"HF_HOME={mount['mountPath']}/" in (ROOT / "Dockerfile").read_text()
        secrets = {one["name"] for one in container["env"] if "valueFrom" in one}
        assert secrets == {"RAYLOOM_API_KEY", "HF_TOKEN"}


def test_the_image_gets_every_package_of_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = {*project["tool"]["mypy"]["packages"], "pyproject.toml", project["project"]["readme"]}
    assert {f"!{name}" for name in wanted} <= set((ROOT / ".dockerignore").read_text().split())


@pytest.mark.parametrize("name", ["serve.yaml", "serve.production.yaml"])
def test_serve_configs_are_valid(name):
    [app] = ServeDeploySchema.model_validate(load(name)).applications
    assert Config.parse(app.args).model


def test_the_cluster_has_room_for_every_replica_and_a_surge():
    [app] = load("serve.production.yaml")["applications"]
    config, nodes = Config.parse(app["args"]), load("cluster.yaml")["available_node_types"]
    for resource, node, names in (
        ("GPU", nodes["gpu_worker"], ["Engine"]),
        ("cpu_worker", nodes["cpu_worker"], ["Ingress", "Postprocess"]),
    ):
        wanted = 1.25 * sum(config.sizing(name).most for name in names)
        assert wanted <= node["max_workers"] * node["resources"][resource]


def test_the_production_config_takes_several_ranks_and_each_cluster_has_a_node_for_them():
    [app] = ServeDeploySchema.model_validate(load("serve.production.yaml")).applications
    config = Config.parse(app.args | {"tensor_parallel_size": 4})
    [overrides] = [one for one in app.deployments if one.name == "Engine"]
    assert "ray_actor_options" not in overrides.model_fields_set, "bundle 0 might not hold them"
    engine = engine_blueprint(config, "Engine", ()).bind()._bound_deployment
    template = {"env_vars": {"RAYLOOM_PRELOAD": "ray", "RAYLOOM_WORKER": "1"}}
    assert engine.ray_actor_options == {"num_cpus": 2, "num_gpus": 1, "runtime_env": template}
    assert config.rank_resources == {"CPU": 2, "GPU": 1}

    node = load("cluster.yaml")["available_node_types"]["multi_gpu_worker"]["resources"]
    groups = {
        one["groupName"]: one for one in ray_service()["rayClusterConfig"]["workerGroupSpecs"]
    }
    pod = groups["multi-gpu"]["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert min(node["CPU"], pod["cpu"]) >= config.sizing("Engine").cpus == 8
    assert min(node["GPU"], pod["nvidia.com/gpu"]) >= 4


def test_ranks_may_not_share_a_gpu():
    with pytest.raises(StartupError, match=r"engine_gpus: .* each rank needs a whole GPU"):
        Config.parse({"model": "m", "tensor_parallel_size": 2, "engine_gpus": 0.5})


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 20),
        ({"device": "cpu"}, 300),
        ({"engine_step_timeout_s": 300}, 300),
        ({"tensor_parallel_size": 1}, 300),
    ],
)
def test_a_step_on_several_gpus_is_given_up_sooner(settings, seconds):
    config = Config.parse({"model": "m", "tensor_parallel_size": 2, "device": "cuda"} | settings)
    assert config.step_timeout_s == seconds


def test_the_launcher_and_kuberay_set_what_the_serve_config_does():
    production, spec = load("serve.production.yaml"), ray_service()
    settings = production["controller_options"]["runtime_env"]["env_vars"]
    options = shlex.split(" ".join(load("cluster.yaml")["docker"]["run_options"]))
    assert {f"{key}={value}" for key, value in settings.items()} <= set(options)
    del production["controller_options"]
    assert yaml.safe_load(spec["serveConfigV2"]) == production
    for pod in pod_specs():
        [container] = pod["containers"]
        assert {one["name"]: one["value"] for one in container["env"] if "value" in one} == settings


def test_a_maximum_under_the_minimum_is_refused_by_name():
    with pytest.raises(StartupError, match=r"engine_max_replicas: .* at least engine_replicas"):
        Config.parse({"model": "m", "engine_replicas": 3, "engine_max_replicas": 2})


def test_scaling_to_zero_needs_a_maximum():
    for most in {}, {"engine_max_replicas": 0}:
        with pytest.raises(StartupError, match=r"engine_max_replicas: .* engine_replicas"):
            Config.parse({"model": "m", "engine_replicas": 0} | most)
    settings = {"engine_replicas": 0, "engine_max_replicas": 1, "prefill_max_replicas": None}
    assert Config.parse({"model": "m"} | settings).sizing("Engine")[:2] == (0, 1)
