"""Every private name of torch that the package uses, each behind a function that says why.

None of these has a public equal. A new release of torch may change any of them, so
tests/runtime/libraries/test_torch_private.py checks that each still means what is said here, and
that no other file uses one.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, BinaryIO

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

# Modules.

MODULE_FIELDS = frozenset(vars(nn.Module()))
"""The attributes that every module has, as opposed to those that its class added."""

COMPILED_MODULE = "_orig_mod"
"""The child in which the wrapper from `torch.compile` keeps the real module."""

CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"
"""The same, for the wrapper of activation checkpointing."""

DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
"""The attribute of a module that lists the parameters for DDP to leave alone."""


CONVERT = "_apply"
"""The method that `to`, `cuda`, `half` and their like call on every module, with a function."""


def own_parameters(module: nn.Module) -> MutableMapping[str, Any]:
    """A module's own parameter slots. Unlike `named_parameters`, no class can override this."""
    return module._parameters


def own_weight(module: nn.Module) -> Any:
    """Its parameter `weight`, or `None`. A scripted module's slots have no `get`."""
    slots = own_parameters(module)
    return slots["weight"] if "weight" in slots else None  # noqa: SIM401


def own_buffers(module: nn.Module) -> MutableMapping[str, Any]:
    """A module's own buffer slots, persistent or not."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether that buffer is in the module's state dict."""
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def own_children(module: nn.Module) -> MutableMapping[str, nn.Module | None]:
    return module._modules


def forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def forward_hooks(module: nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_hooks.values()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def remove_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Take hooks off without their handles, which Ctrl-C can lose. Forward pre-hooks go last."""
    for hooks in (
        module._state_dict_pre_hooks,
        module._load_state_dict_pre_hooks,
        module._forward_hooks,
        module._forward_pre_hooks,
    ):
        for key, hook in list(hooks.items()):
            # Torch wraps the hooks on loading.
            if is_ours(getattr(hook, "hook", hook)):
                module._forward_hooks_always_called.pop(key, None)
                del hooks[key]


def _frames() -> list[FrameType]:
    """Those of every thread. A caller that keeps the list in a variable makes a cycle."""
    return [
        frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)
    ]


def is_being_called(module_id: int) -> bool:
    """Whether the module with this id is in its call now, on any thread."""
    calls = [frame for frame in _frames() if "_call_impl" in frame.f_code.co_name]
    return any(id(frame.f_locals.get("self")) == module_id for frame in calls)


def compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has put in the place of its call, hooks included."""
    call: Callable[..., Any] | None = vars(module).get("_compiled_call_impl")
    return call


def set_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = call


def step_pre_hooks(optimizer: torch.optim.Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_step_pre_hooks.values()


def steps_under_way(optimizer: torch.optim.Optimizer) -> int:
    """How many of its hooked `step` methods are running. A subclass's may call its parent's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    hooked = (frame for frame in frames if "profile_hook_step" in frame.f_code.co_qualname)
    return sum(frame.f_locals.get("self") is optimizer for frame in hooked)


def no_step_hooks() -> dict[str, Any]:
    """The attributes in which an optimizer keeps its step hooks, each with none."""
    return {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}


def bare_step(optimizer: torch.optim.Optimizer) -> None:
    """Run its class's `step`, past the hooks and past a scheduler's wrapper."""
    step: Any = type(optimizer).step
    if "profile_hook_step" in step.__code__.co_qualname:
        step = step.__wrapped__
    step(optimizer)


def make_step_pre_hook_last(optimizer: torch.optim.Optimizer, handle: RemovableHandle) -> None:
    """Inside a step, their order cannot change."""
    hooks: Any = optimizer._optimizer_step_pre_hooks
    if not steps_under_way(optimizer):
        hooks.move_to_end(handle.id)


def make_step_post_hook_first(optimizer: torch.optim.Optimizer, handle: RemovableHandle) -> None:
    """Call this from a pre-hook, when none of them is running."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks.move_to_end(handle.id, last=False)


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether it has scaled a loss. It makes its scale only then."""
    return scaler._scale is not None


# Tensors and storages.

as_stored: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass
"""A context in which no tensor's class is asked, so that each is seen as it is stored."""

as_scripts_see: Callable[[], AbstractContextManager[Any]] = torch._C._EnableTorchFunction
"""A context that undoes `as_stored`, for running the script's own code."""


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """`as_stored`, and what is made is an ordinary tensor: for no inference, and no `torch.func`.

    It runs twice for each streamed block, and `inference_mode(False)` takes several times as long.
    """
    with as_stored(), torch._C._DisableFuncTorch(), torch._C._InferenceMode(False):
        yield


def storage_id(storage: torch.UntypedStorage) -> int:
    """Tells storages apart while they live. Empty and meta ones have no address to go by."""
    return int(storage._cdata)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in this storage."""
    # The storage's own Python object is counted too.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_held_by_python_alone(tensor: torch.Tensor) -> bool:
    """False while a view or a DLPack capsule refers to this very tensor."""
    return bool(tensor._use_count() == 1)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, except those through `.data`."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd knows this as a view, in which case it keeps its base alive."""
    return tensor._base is not None


def is_of_a_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def is_making_a_parameter() -> bool:
    """Whether `nn.Parameter` has called `detach`, which must then give its argument's class."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 3)
    return any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in frames)


def was_born_in_inference(tensor: torch.Tensor) -> bool:
    """Whether the tensor object itself was made under `inference_mode`.

    An ordinary tensor that was only given such contents still counts its versions.
    """
    if not tensor.is_inference():
        return False
    try:
        version(tensor)
    except RuntimeError:
        return True
    return False


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange everything but the Python objects. `swap_tensors` refuses weak references."""
    torch._C._swap_tensor_impl(first, second)


def new_wrapper(
    cls: type[torch.Tensor],
    like: torch.Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """A tensor of a wrapper subclass, with the layout of `like` and no memory."""
    wrapper: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=dtype or like.dtype,
        device=device,
    )
    return wrapper


def set_wrapper_device(
    wrapper: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Make a wrapper subclass report `device`, and `dtype`. Its payload is not touched."""
    with as_stored():
        shell = new_wrapper(type(wrapper), wrapper, device, dtype)
        if wrapper.is_meta:  # `.data =` cannot leave that device.
            swap_contents(wrapper, shell)
        else:
            descriptor: Any = torch.Tensor.data  # A class may refuse a script's assignment.
            descriptor.__set__(wrapper, shell)


def empty_host_cache() -> None:
    """Hand freed pinned blocks back to the system. Only older releases lack the public call."""
    older = getattr(torch._C, "_host_emptyCache", None)
    if empty := getattr(torch.accelerator, "empty_host_cache", older):
        empty()


# Autograd.


def in_backward() -> bool:
    """Whether a backward pass is running. It is true in a checkpoint's recomputation too."""
    return bool(torch._C._current_graph_task_id() != -1)


def is_profiling() -> bool:
    """Whether a profiler, or `emit_nvtx`, is recording on this thread."""
    return bool(torch._C._autograd._profiler_enabled())


def is_in_nested_backward() -> bool:
    """Asked as a pass ends: whether it ran inside another, as a reentrant checkpoint's does."""
    return torch._C._current_autograd_node() is not None


def nodes_after_nested_backward() -> list[Any]:
    """Asked as such a pass ends: nodes that the outer one is yet to run. Else there are none."""
    node: Any = torch._C._current_autograd_node()
    following = [] if node is None else [each for each, _ in node.next_functions]
    return [each for each in following if each is not None]


def will_run(node: Any) -> bool:
    """Whether the running backward pass reaches this node."""
    return bool(torch._C._will_engine_execute_node(node))


def is_only_asking_for_gradients() -> bool:
    """Whether the running pass is one of `autograd.grad`, which adds to no `.grad`."""
    code = torch.autograd.grad.__code__
    return any(frame.f_code is code for frame in _frames())


def running_losses() -> list[torch.Tensor]:
    """The tensors that the running `backward()` was called on. Autograd tells its hooks nothing."""
    code = torch.autograd.backward.__code__
    given = [frame.f_locals["tensors"] for frame in _frames() if frame.f_code is code]
    return list(filter(torch.is_tensor, tree_leaves(given)))


def gradient_hooks(parameter: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The table in which autograd finds those from `register_hook`, by their handles' ids."""
    return parameter._backward_hooks or {}


def post_accumulate_hooks(parameter: torch.Tensor) -> dict[int, Callable[..., Any]]:
    return parameter._post_accumulate_grad_hooks or {}


def make_post_accumulate_hook_last(handle: RemovableHandle) -> None:
    hooks = handle.hooks_dict_ref()
    # Autograd goes by the order of insertion, which `move_to_end` leaves as it is.
    if hooks is not None and handle.id in hooks and next(reversed(hooks)) != handle.id:
        hooks[handle.id] = hooks.pop(handle.id)


def cast_from(tensor: torch.Tensor) -> torch.Tensor | None:
    """The parameter that learns of which this is a converted copy, or a view of such a copy."""
    node: Any = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def backward_retains_graph() -> bool:
    """Whether the running backward pass was told to keep its graph for another."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. If the pass fails, it is never called."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. The numbers only go up."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


SavedTensorHooks = tuple[Callable[..., Any], Callable[..., Any]]


def allows_saved_tensor_hooks() -> bool:
    """`torch.func.grad` and `vjp` do not."""
    autograd: Any = torch._C._autograd
    return bool(autograd._saved_tensors_hooks_is_enabled())


def innermost_saved_tensor_hooks() -> SavedTensorHooks | None:
    """The pair of `pack` and `unpack` that is in force on this thread."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else (hooks[0], hooks[1])


def replace_saved_tensor_hooks(hooks: SavedTensorHooks | None) -> None:
    """Pop the innermost pair if there is one, and push `hooks` if they are given."""
    autograd = torch._C._autograd
    steps: list[Callable[[], None]] = []
    if innermost_saved_tensor_hooks() is not None:
        steps.append(autograd._pop_saved_tensors_default_hooks)
    if hooks is not None:
        steps.append(functools.partial(autograd._push_saved_tensors_default_hooks, *hooks))
    # No Python code runs between the two, so Ctrl-C cannot come between them.
    list(map(operator.call, steps))


# Operators, as a `TorchDispatchMode` sees them.

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
"""What `.item()`, `int()` and `bool()` come down to."""


def gives_new_memory(op: Any) -> bool:
    """Whether an operator's results are new tensors, and not its arguments or views of them."""
    is_hidden_view = op is torch.ops.aten._unsafe_view.default
    return not (op.is_view or op._schema.is_mutable or is_hidden_view)


def gives_a_list(op: Any) -> bool:
    """Whether its result is a list of tensors, as that of `split` is."""
    return isinstance(op._schema.returns[0].type, torch.ListType)


def written_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors among its arguments that an operator writes to."""
    written = []
    for index, argument in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))
    return written


FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
FUSED_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def fused_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """Attention that keeps no matrix of scores, also on the meta device."""
    output: torch.Tensor = FUSED_ATTENTION(query, key, value, attn_mask=mask)[0]
    return output


# Checkpoints.


def load_without_data(stream: BinaryIO) -> object:
    """What `torch.load` gives with `weights_only`, but none of the tensors' bytes are read."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.load(stream, "cpu", weights_only=True, mmap=False)


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Where in its file the storage of such a tensor begins. `None` if it is not a plain tensor."""
    from torch._subclasses.fake_tensor import FakeTensor

    if type(tensor) is not FakeTensor or tensor.layout != torch.strided:
        return None
    if tensor.is_conj() or tensor.is_neg():
        return None
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
