"""Every use of a private name of torch or torchdata. When a new version of either breaks perdure, look here first.

The one exception is `torch._dynamo` in the fork server's list of modules to preload. That list is needed before torch
may be imported, so it cannot come from this module.
"""

import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data._utils import pin_memory, worker

# If this attribute is set, `Module.__call__` calls it in place of `call_uncompiled(module)`. Unlike a forward hook, it
# is not traced by torch.compile, is left out of a module's copies and pickles, and turns off no fast path.
CALL_OVERRIDE = "_compiled_call_impl"
# The attributes under which DDP, torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPER_ATTRIBUTES = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# The key in a scheduler's `state_dict` for the learning rates that it last set.
LAST_LR_KEY = "_last_lr"

# Functions and files to look for in a rank's stack, to tell what the rank is waiting for.
LOADER_WAIT_FUNCTION = "_get_data"  # a DataLoader waits for a batch from its worker processes
DDP_BROADCAST_FUNCTION = "_distributed_broadcast_coalesced"
BACKWARD_FUNCTION = "_engine_run_backward"
DEVICE_WAIT_FUNCTION = "synchronize"  # of a GPU, a stream or an event
COLLECTIVE_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/_functional_collectives.py")

# Methods of `ProcessGroup` that torch called under these names before it gave them public ones.
ALL_GATHER_METHOD, REDUCE_SCATTER_METHOD = "_allgather_base", "_reduce_scatter_base"


def call_uncompiled(module: nn.Module) -> Callable[..., Any]:
    """Return the function that runs the module's hooks and `forward`, bypassing `CALL_OVERRIDE`."""
    return module._call_impl


def never_compile(function: Callable[..., Any], *, nor_callees: bool) -> None:
    """Keep torch.compile from tracing `function`, and with `nor_callees` also the functions that it calls.

    This does what `torch.compiler.disable` does, without its slow import of `torch._dynamo`.
    """
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if nor_callees else default))


def operations_are_intercepted() -> bool:
    """Whether a `torch.func` transform or a dispatch mode, such as a FLOP counter, would see what is computed now."""
    return bool(torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack())


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], non_blocking: bool = False) -> None:
    """Copy each source into its target, in one fused call."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources), non_blocking)


def add_all(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]) -> None:
    """Add each term to its target in place, in one fused call."""
    if targets:
        torch._foreach_add_(list(targets), list(terms))


def local_tensor(dtensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor. `to_local` would go through autograd, at many times the cost."""
    local: torch.Tensor = dtensor._local_tensor
    return local if type(local) is torch.Tensor or not hasattr(local, "wait") else local.wait()


def shard_offsets(shape: torch.Size, mesh: Any, placements: Sequence[Any]) -> tuple[int, ...]:
    """Return where this rank's shard begins in each dimension of the whole tensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def fsdp_groups(root: nn.Module) -> list[Any]:
    """Return FSDP2's parameter groups under `root`, which are its own records of the parameters that it shards."""
    return [group for module in root.modules() for group in _own_fsdp_groups(module)]


def _own_fsdp_groups(module: Any) -> list[Any]:
    if not hasattr(module, "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))


def holds_unreduced_gradients(fsdp_group: Any) -> bool:
    """Whether FSDP2 holds gradients outside `.grad`, as it does after a backward pass with gradient sync off."""
    return fsdp_group._partial_reduce_output is not None or any(
        record.unsharded_accumulated_grad is not None
        or (hasattr(record, "_unsharded_param") and record._unsharded_param.grad is not None)
        for record in fsdp_group.fsdp_params
    )


def reset_fsdp() -> None:
    """Make every FSDP2 module in the process as it is before a first step, so that it makes the same collectives.

    Its parameters are resharded, and it drops unreduced gradients and the order in which it would prefetch.
    """
    states = sys.modules.get("torch.distributed._composable_state")
    for module in [*states._module_state_mapping] if states else ():
        for group in _own_fsdp_groups(module):
            group._all_gather_result = group._partial_reduce_output = None
            group._post_forward_indices.clear()
            getattr(group.comm_ctx, "post_forward_order", []).clear()  # it is made in the first forward pass
            for record in group.fsdp_params:
                record.unsharded_accumulated_grad = None
            for unsharded in unsharded_parameters(group).values():
                unsharded.grad = None
            group.reshard()


def unsharded_parameters(fsdp_group: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Map each sharded parameter to the unsharded one that autograd sees, which exists from the first forward on."""
    records = fsdp_group.fsdp_params
    return {r.sharded_param: r._unsharded_param for r in records if hasattr(r, "_unsharded_param")}


def overlaps_with_ddp(zero_optimizer: Any) -> bool:
    return bool(zero_optimizer._overlap_with_ddp)


def version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place change."""
    return tensor._version


def uncoalesced_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse tensor's indices and values uncoalesced. Coalescing would change the order of later sums."""
    return sparse._indices(), sparse._values()


def wrapped_child(module: nn.Module) -> str | None:
    """If `module` is a DDP, DataParallel or torch.compile wrapper, return the attribute that holds the wrapped one."""
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    return "_orig_mod" if compiler and isinstance(module, compiler.OptimizedModule) else None


def structure_signature(modules: Sequence[nn.Module], *, with_parameters: bool) -> list[Any]:
    """A value that changes when one of `modules` gets another class, child or parameter, or a parameter is resized."""
    children = [id(child) for module in modules for child in module._modules.values()]
    owners = [module._parameters for module in modules if module._parameters] if with_parameters else []
    parameters = [p for owner in owners for p in owner.values() if p is not None]
    forms = [(p.shape, p.dtype) if not nn.parameter.is_lazy(p) else () for p in parameters]
    keys = [key for owner in owners for key, _ in owner.items()]  # a scripted module's cannot be iterated over
    return [[*map(type, modules)], children, keys, [*map(id, parameters)], forms]


def has_buffer(module: nn.Module, name: str) -> bool:
    """Whether `name` is registered as a buffer, even if its value is None."""
    return name in module._buffers


def order_parameters(module: nn.Module, names: Iterable[str]) -> None:
    """Move the named parameters, in the given order, to the end of the module's own parameters."""
    for name in names:
        if name in module._parameters:
            module._parameters[name] = module._parameters.pop(name)


def parameters_at_wrapping(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Return the parameters that the module had when DDP wrapped it, except those that DDP was told to ignore."""
    return ddp._module_parameters


def scheduler_steps(scheduler: Any) -> int:
    """How often one of torch's schedulers has been stepped. A `ChainedScheduler` keeps no count of its own."""
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else scheduler_steps(scheduler._schedulers[0])


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that a restored optimizer has never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def settle_buckets(ddp: DistributedDataParallel) -> dict[torch.Tensor, torch.Tensor]:
    """Make DDP choose its final gradient buckets now. Collective.

    Left alone, DDP rebuilds its buckets after its first step. That changes the order in which the gradients of three or
    more ranks are summed, so the first step after a restore would differ from the same step in a clean run.

    Returns the bucket view that DDP will use as each parameter's gradient, if `gradient_as_bucket_view` is set.
    """
    if ddp._has_rebuilt_buckets or not hasattr(ddp, "reducer"):
        return {}
    if ddp.find_unused_parameters and not ddp.static_graph:  # DDP never rebuilds its buckets then
        return {}
    reducer: Any = ddp.reducer
    parameters = [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
    sparse = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse for module in ddp.modules())
    gradients = [parameter.grad for parameter in parameters]
    hooked = any(p._post_accumulate_grad_hooks or hasattr(p, "_in_backward_optimizers") for p in parameters)
    if ddp.static_graph or sparse or hooked:
        # A dummy backward pass would be recorded as the static graph, be refused for a sparse gradient, or run hooks
        # that change the weights. So fill the buckets in the order of the parameters.
        reducer._push_all_rebuilt_params()
    else:
        _set_gradients(parameters, [None] * len(parameters))
        with torch.enable_grad():
            zeros = [parameter.sum().real * 0 for parameter in parameters]
            reducer.prepare_for_backward([])
            torch.autograd.backward(zeros)  # last parameter first, much as in a real pass
    with_views = ddp.gradient_as_bucket_view and not sparse  # the rebuild moves a gradient that it finds into a bucket
    _set_gradients(parameters, [torch.zeros_like(parameter) if with_views else None for parameter in parameters])
    ddp._has_rebuilt_buckets = reducer._rebuild_buckets()
    views: dict[torch.Tensor, torch.Tensor] = {p: p.grad for p in parameters if p.grad is not None}
    _set_gradients(parameters, gradients)
    return views


def _set_gradients(parameters: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def forget_used_parameters(ddp: DistributedDataParallel) -> None:
    """Clear the marks that `find_unused_parameters` has collected under `no_sync`."""
    if ddp.find_unused_parameters and not ddp.static_graph:  # any other would then rebuild its buckets
        ddp.reducer._reset_state()


def parameters_ddp_ignores(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    return [p for name, p in ddp.module.named_parameters() if name in ddp.parameters_to_ignore]


def broadcast_buffers(ddp: DistributedDataParallel) -> None:
    """Broadcast the buffers now, as DDP would at the start of its next forward pass. Collective."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()


def to_device(batch: Any, device: torch.device) -> Any:
    """Return `batch` with each tensor moved to `device`. Any leaf with a `to` method, as in Hugging Face, moves too."""
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch) if torch.is_tensor(leaf)]


def is_stateful_loader(target: Any) -> bool:
    """Whether `target` is a torchdata `StatefulDataLoader`. The test is by name, so torchdata need not be installed."""
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(target).__mro__) and hasattr(target, "_iterator")


def has_iterator(loader: Any) -> bool:
    """Whether a `StatefulDataLoader`, or a `DataLoader` with persistent workers, has started, which draws a seed."""
    return loader._iterator is not None


def is_loader_iterator(value: Any) -> bool:
    return issubclass(type(value), torch.utils.data.dataloader._BaseDataLoaderIter)


def iterates(iterator: Any, loader: Any) -> bool:
    """Whether a `DataLoader`'s iterator was made by `loader`, which may be any object."""
    is_loader = issubclass(type(loader), torch.utils.data.DataLoader)
    return is_loader and getattr(iterator, "_index_sampler", None) is loader._index_sampler


def is_being_iterated(loader: Any) -> bool:
    """Whether an iterator of a `DataLoader` is alive, other than one that awaits the next `iter`. It is slow."""
    own = getattr(loader, "_iterator", None)
    unused = own if has_unused_iterator(loader) else None
    return any(is_loader_iterator(each) and each is not unused and iterates(each, loader) for each in gc.get_objects())


def has_unused_iterator(loader: Any) -> bool:
    """Whether a `StatefulDataLoader` has started an iterator to answer `state_dict`, which the next `iter` will get."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def mark_iterator(loader: Any, *, unused: bool) -> None:
    """Set whether the next `iter` gets a `StatefulDataLoader`'s present iterator. Other loaders are left alone."""
    if is_stateful_loader(loader) and has_iterator(loader):
        loader._initial_iter_for_state_dict = unused


def base_seed(stateful_loader: Any) -> int:
    """Return the seed that the loader's iterator drew for its workers."""
    return int(stateful_loader._iterator._base_seed)


def release_iterator(stateful_loader: Any) -> Any:
    """Make the loader drop its iterator. Return that iterator if something else still refers to it, or else None."""
    reference = weakref.ref(stateful_loader._iterator) if has_iterator(stateful_loader) else None
    stateful_loader._iterator = None
    return reference and reference()


def restart_iterator(stateful_loader: Any, iterator: Any, state: dict[str, Any]) -> None:
    """Restart `iterator` in place from the loader's saved `state`, and make it the loader's iterator again."""
    if stateful_loader.num_workers:
        iterator._shutdown_workers()
    iterator.__init__(stateful_loader, state)
    stateful_loader._iterator = iterator


def pipeline_stage_classes() -> tuple[Any, ...]:
    """Return the classes of pipeline stages, manual and traced, as far as the script has imported them."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    classes = [module._PipelineStageBase] if module else []
    for each in classes:
        classes += each.__subclasses__()
    return tuple(classes)


def around_shape_inference(context: Callable[[Any, list[nn.Module], bool], AbstractContextManager[None]]) -> None:
    """Have every pipeline schedule enter `context` for the start of each step, where it infers shapes if it must.

    `context` is given the schedule, its stages' modules, and whether the step has a backward pass.
    """

    def in_context(initialize: Callable[..., None]) -> Callable[..., None]:
        def initialize_in_context(schedule: Any, *args: Any, **kwargs: Any) -> None:
            stages = getattr(schedule, "_stages", None) or [schedule._stage]
            with context(schedule, [stage.submod for stage in stages], schedule._has_backward):
                initialize(schedule, *args, **kwargs)

        return initialize_in_context

    schedules = sys.modules["torch.distributed.pipelining.schedules"]
    single, multiple = schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti
    single._initialize_stage = in_context(single._initialize_stage)
    multiple._initialize_stages = in_context(multiple._initialize_stages)


def around_pipeline_evaluation(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have every pipeline schedule's `eval` run inside `context`."""
    base = sys.modules["torch.distributed.pipelining.schedules"]._PipelineSchedule
    if evaluate := getattr(base, "eval", None):  # older versions of torch have none

        @functools.wraps(evaluate)
        def evaluate_in_context(*args: Any, **kwargs: Any) -> Any:
            with context():
                return evaluate(*args, **kwargs)

        base.eval = evaluate_in_context


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return "comm_hook" in ddp._get_ddp_logging_data()


def collectives_begun() -> dict[str, int]:
    """Return how many collectives this rank has begun in each process group, by the group's name."""
    counts: dict[str, int] = {}
    groups: dict[Any, Any] = torch.distributed.distributed_c10d._world.pg_names
    for group, name in list(groups.items()):
        with suppress(RuntimeError):  # not every backend counts them, which is normal, and this runs at every heartbeat
            counts[name] = group._get_sequence_number_for_group()
    return counts


class NewGroup(NamedTuple):
    """The arguments with which torch is about to make a process group."""

    name: str
    store: dist.Store
    rank: int
    size: int
    backends: dict[str, str]  # by type of device
    timeout: timedelta
    options: Any
    device: torch.device | None


def intercept_new_groups(make: Callable[[NewGroup], Any], accepts: Callable[[dict[str, str]], bool]) -> None:
    """Have `make` create each process group whose backends `accepts` takes.

    torch lets a backend of one's own return the whole group. The script names another backend, so its choice is swapped
    on the way into the one function that makes groups, and put back for `get_backend` to report.
    """
    c10d: Any = dist.distributed_c10d
    original = c10d._new_process_group_helper

    def create(given: Any, asked: tuple[dict[str, str], Any, torch.device | None]) -> Any:
        place = given.group_id, given.store, given.group_rank, given.group_size
        return make(NewGroup(*place, asked[0], given.timeout, *asked[1:]))

    def helper(size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **keywords: Any) -> Any:
        config = c10d.BackendConfig(backend)
        by_device = {device: str(name) for device, name in config.get_device_backend_map().items()}
        if not accepts(by_device):
            return original(size, rank, ranks, backend, *rest, **keywords)
        # Without a device, torch makes each subgroup anew and does not split its parent's communicator.
        asked = by_device, keywords.get("backend_options"), keywords.get("device_id")
        keywords |= {"backend_options": asked, "device_id": None}
        group, store = original(size, rank, ranks, dist.Backend("perdure"), *rest, **keywords)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), str(config)
        return group, store

    dist.Backend.register_backend("perdure", create, extended_api=True, devices=["cpu"])
    c10d._new_process_group_helper = helper


def skip_rendezvous(rank: int, world_size: int) -> None:
    """Let `init_process_group` return without reaching a store or another rank."""
    c10d: Any = dist.distributed_c10d
    c10d.rendezvous = lambda *_, **__: iter([(dist.HashStore(), rank, world_size)])


def group_of(
    store: dist.Store, rank: int, size: int, backends: Mapping[str, Any], bound_to: torch.device | None
) -> dist.ProcessGroup:
    """Put gloo or NCCL backends, by type of device, together as a process group."""
    group: Any = dist.ProcessGroup(store, rank, size)
    if bound_to:
        group.bound_device_id = bound_to
    kinds = {device: getattr(group.BackendType, backend.name().upper()) for device, backend in backends.items()}
    group._set_default_backend(kinds.get("cuda") or next(iter(kinds.values())))
    for device, backend in backends.items():
        group._register_backend(torch.device(device), kinds[device], backend)
    return group  # type: ignore[no-any-return]


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def set_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def start_coalescing(group: Any, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> dist.Work | None:
    return group._end_coalescing(device)  # type: ignore[no-any-return]


def coalesce_batches(coalesces: Callable[[Any], bool]) -> None:
    """Have `batch_isend_irecv` launch its operations together in the groups that `coalesces` picks.

    Before 2.14, torch launches them one by one for a subclass of `ProcessGroup`. On NCCL an exchange then deadlocks.
    """
    c10d: Any = dist.distributed_c10d
    one_by_one = c10d.batch_isend_irecv

    @functools.wraps(one_by_one)
    def together(p2p_op_list: list[Any]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if device.type != "cuda" or not coalesces(group):
            return one_by_one(p2p_op_list)
        with c10d._coalescing_manager(group, device, async_ops=True) as batch:
            one_by_one(p2p_op_list)
        return batch.works

    if torch.__version__ < "2.14":
        dist.batch_isend_irecv = c10d.batch_isend_irecv = together


def gather_through_python() -> None:
    """Have the all-gather that Inductor emits for a given output reach a subclass of `ProcessGroup`.

    torch's C++ calls a method there which a subclass cannot override.
    """
    c10d: Any = dist.distributed_c10d

    def all_gather_out(own: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        torch._C._distributed_c10d._register_work(out, group._allgather_base(out, own.contiguous()))
        return out

    torch.library.impl("_c10d_functional::all_gather_into_tensor_out", ("cpu", "cuda"), all_gather_out)


def forward_backend_queries(kind: Any, contents: Callable[[Any], tuple[Any, Mapping[str, str]]]) -> None:
    """Have a subclass of `ProcessGroup` answer torch's questions about its backends.

    `contents` returns the group that has them, or None for the time being, and their names by type of device.
    """

    def forwarded(name: str) -> Callable[..., Any]:
        def method(group: Any, *arguments: Any) -> Any:
            if not (inner := contents(group)[0]):
                raise RuntimeError("the process group is not connected")
            return getattr(inner, name)(*arguments)

        return method

    for name in ("get_backend", "_get_backend", "_get_sequence_number_for_group", "_add_ephemeral_timeout"):
        if hasattr(kind, name):
            setattr(kind, name, forwarded(name))
    kind.name = kind._get_backend_name = lambda group: contents(group)[1].get("cuda") or contents(group)[1]["cpu"]
    kind._device_types = property(lambda group: [*map(torch.device, contents(group)[1])])


def stop_workers(loader: Any) -> None:
    """Make a `DataLoader` with persistent workers as it was before its first epoch."""
    if (iterator := loader._iterator) is not None:
        iterator._shutdown_workers()
    loader._iterator = None


def numa_cpus(local_rank: int, options: Any) -> list[int]:
    """Return the CPUs to which torchrun's --numa-binding would bind a rank."""
    from torch.numa.binding import _get_validated_logical_cpus_to_bind_to as cpus_of

    index = "gpu_index" if "gpu_index" in inspect.signature(cpus_of).parameters else "device_index"  # since 2.14
    return sorted(cpus_of(**{index: local_rank}, numa_options=options))


def pinned(batch: Any) -> Any:
    """Return `batch` in pinned memory, as a `DataLoader` would."""
    return pin_memory.pin_memory(batch)


def set_workers_dataset(dataset: Any) -> None:
    """In a loader's worker, make `dataset` the one that `get_worker_info` gives."""
    object.__setattr__(worker._worker_info, "dataset", dataset)


@contextmanager
def as_worker(number: int, count: int) -> Iterator[None]:
    """Have `get_worker_info` describe that worker of `count`, or no worker if `count` is 0."""
    real: Any = worker._worker_info
    seed, dataset = getattr(real, "seed", 0), real and real.dataset
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset) if count else None
    try:
        yield
    finally:
        worker._worker_info = real
