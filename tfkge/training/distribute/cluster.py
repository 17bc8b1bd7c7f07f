"""Creates the `tf.distribute` strategy, and finds this process's role from TF_CONFIG."""

import dataclasses
import logging
import os
import subprocess

from tfkge.backend import tf
from tfkge.data.notices import format_count
from tfkge.training.config import RunOptions
from tfkge.utils.errors import Parameter, ParameterError, UserError
from tfkge.utils.quiet import suppress_native_output

_UNAUTHENTICATED = (
    "This task's port has no authentication, and listens on every interface. Anyone who reaches "
    "it can run code here, so use a private network."
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Cluster:
    strategy: tf.distribute.Strategy
    is_chief: bool = True  # the one whose files are the run
    servers: int = 0  # parameter servers
    workers: int = 0  # those that use them

    @property
    def has_peers(self) -> bool:
        """Whether other processes run the same loop."""
        return isinstance(self.strategy, tf.distribute.MultiWorkerMirroredStrategy)

    @property
    def is_one_cpu(self) -> bool:
        if not isinstance(self.strategy, tf.distribute.MirroredStrategy):
            return False
        devices = self.strategy.extended.worker_devices
        return len(devices) == 1 and "CPU" in devices[0]

    def describe(self, cores: int) -> str:
        """Describes the devices that train."""
        if self.servers:
            servers = format_count(self.servers, "parameter server")
            return f"{format_count(self.workers, 'worker')}, with {servers}"
        if self.is_one_cpu:
            return "the CPU" if cores == 1 else f"the CPU, with {cores} parallel workers"
        devices = ", ".join(
            x.rpartition("device:")[2] for x in self.strategy.extended.worker_devices
        )
        replicas = self.strategy.num_replicas_in_sync
        return (
            f"{devices}, among {format_count(replicas, 'replica')}" if self.has_peers else devices
        )


def join_cluster(options: RunOptions) -> Cluster:
    """Creates the strategy, which connects to the cluster's other processes."""
    tf.get_logger().addFilter(_is_not_strategy_banner)
    if options.strategy == "mirrored":
        return Cluster(_create_mirrored_strategy(options.cpu_replicas))
    resolver = _create_resolver(options.strategy)
    _log.warning(_UNAUTHENTICATED)
    if options.strategy == "multi_worker":
        chief = ("chief" if "chief" in resolver.cluster_spec().jobs else "worker", 0)
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
        return Cluster(strategy, (resolver.task_type, resolver.task_id) == chief)
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    servers, workers = (resolver.cluster_spec().num_tasks(job) for job in ("ps", "worker"))
    return Cluster(strategy, servers=servers, workers=workers)


def serve_unless_chief() -> None:
    """Runs this process as a parameter server or as its worker, until it is stopped."""
    resolver = _create_resolver("parameter_server")
    if not {"chief", "worker", "ps"} <= set(resolver.cluster_spec().jobs):
        raise ParameterError("{strategy=parameter_server} needs chief, worker and ps in TF_CONFIG.")
    if resolver.task_type != "chief":
        _log.warning(_UNAUTHENTICATED)
        _log.info("Serving as %s %d until stopped.", resolver.task_type, resolver.task_id)
        task = resolver.task_type, resolver.task_id
        tf.distribute.Server(resolver.cluster_spec(), *task, protocol="grpc").join()


def has_gpu() -> bool:
    with suppress_native_output():  # looking for GPUs complains when there are none
        return bool(tf.config.list_physical_devices("GPU"))


def _has_nvidia_device() -> bool:
    try:
        output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return output.startswith(b"GPU")


def _is_not_strategy_banner(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Using MirroredStrategy")


def _create_resolver(strategy: str) -> tf.distribute.cluster_resolver.TFConfigClusterResolver:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    try:
        resolver.cluster_spec().task_address(resolver.task_type, resolver.task_id)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ParameterError(
            "{} needs the variable TF_CONFIG to hold the cluster and this task's role, as "
            "JSON ({}).",
            Parameter("strategy", strategy),
            error,
        ) from None
    return resolver


def _create_mirrored_strategy(cpu_replicas: int | None) -> tf.distribute.Strategy:
    if has_gpu() and cpu_replicas is None:
        return tf.distribute.MirroredStrategy()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if cpu_replicas is None and not is_hidden and _has_nvidia_device():
        _log.warning(
            "This machine has a GPU that TensorFlow cannot use, so the CPU trains. On Linux, "
            "`pip install 'tensorflow[and-cuda]'` adds the CUDA libraries."
        )
    count = cpu_replicas or 1
    cpu = tf.config.list_physical_devices("CPU")[0]
    if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
        try:
            devices = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, devices)
        except RuntimeError:
            raise UserError(
                "TensorFlow can split the CPU only before its first use. Start a new process."
            ) from None
    devices = [f"CPU:{index}" for index in range(count)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
