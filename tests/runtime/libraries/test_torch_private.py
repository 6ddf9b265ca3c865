"""Each private name of torch still means what we assume, and only two files use any."""

import ast
import contextlib
from pathlib import Path

import pytest
import torch
from support import quantise
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import placement
from placement.runtime.libraries import torch_private as private

# These belong to the standard library, to diffusers, to transformers, to bitsandbytes and to us.
NOT_TORCH = {"_replace", "_set_gradient_checkpointing", "_fix_state_dict_keys_on_load"}
NOT_TORCH |= {"_quantize", "_resolved", "_convert_deprecated_attention_blocks"}
NOT_TORCH |= {"_get_key_renaming_mapping", "_checkpoint_conversion_mapping"}


def foreign_private_names(source):
    """Private attributes and imports in a file, other than those that it defines itself."""
    nodes = list(ast.walk(ast.parse(source)))
    used, defined = set(), set()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            used.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            used.update(part for alias in node.names for part in alias.name.split("."))
    return {n for n in used - defined - NOT_TORCH if n.startswith("_") and not n.endswith("__")}


def test_no_other_file_uses_a_private_name():
    files = Path(placement.__file__).parent.rglob("*.py")
    found = {
        file.name: names for file in files if (names := foreign_private_names(file.read_text()))
    }
    assert found.pop("torch_private.py") >= {"_C", "_parameters", "_pytree"}
    assert found.pop("torch_parallel.py") >= {"_local_tensor"}  # tests/runtime/parallel uses them.
    assert found == {}


def test_a_checkpoint_is_listed_without_its_data(tmp_path):
    torch.save({"first": torch.zeros(3), "second": torch.arange(4.0)}, file := tmp_path / "a.pt")
    with file.open("rb") as stream:
        start = private.checkpoint_offset(private.load_without_data(stream)["second"])
    assert file.read_bytes()[start : start + 16] == torch.arange(4.0).numpy().tobytes()


def test_a_modules_own_slots():
    module = nn.Sequential(nn.Linear(2, 2, bias=False))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    module.extra = 3
    assert private.own_children(module) == {"0": module[0]}
    assert list(private.own_buffers(module)) == ["unsaved"]
    assert list(private.own_parameters(module[0])) == ["weight", "bias"]
    private.own_parameters(module[0])["weight"] = new = nn.Parameter(torch.ones(2, 2))
    assert module[0].weight is new
    assert vars(module).keys() - private.MODULE_FIELDS == {"extra"}


def test_a_modules_hooks():
    module = nn.Identity()
    assert not private.has_forward_hooks(module)
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    assert list(private.forward_pre_hooks(module)) == [print] and private.has_forward_hooks(module)


def test_where_wrappers_keep_the_real_module():
    module = nn.Linear(2, 2)
    assert dict(torch.compile(module).named_children()) == {private.COMPILED_MODULE: module}
    wrapper = checkpoint_wrapper(module)
    assert dict(wrapper.named_children()) == {private.CHECKPOINTED_MODULE: module}


def test_the_list_that_ddp_ignores():
    module = nn.Linear(2, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert getattr(module, private.DDP_IGNORED) == ["bias"]


def test_storages_are_told_apart_and_their_tensors_counted():
    first, second = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    ids = [private.storage_id(t.untyped_storage()) for t in (first, first[1:], second)]
    assert ids[0] == ids[1] != ids[2]
    tensor = torch.ones(4)
    assert private.storage_users(tensor.untyped_storage()) == 1
    view = tensor[1:]
    assert private.storage_users(view.untyped_storage()) == 2


def test_a_view_holds_its_base():
    tensor = torch.ones(4)
    assert private.is_held_by_python_alone(tensor)
    view = tensor[1:]
    assert private.is_view(view) and not private.is_held_by_python_alone(tensor)


def test_a_profiler_is_noticed():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private.is_profiling()
    assert not private.is_profiling()


def test_versions_and_views():
    tensor = torch.ones(4)
    tensor.data.add_(1)
    assert private.version(tensor) == 0
    tensor.add_(1)
    assert private.version(tensor) == 1
    assert private.is_view(tensor[1:]) and not private.is_view(tensor[1:].data)


def test_a_tensor_born_in_inference_differs_from_one_given_such_contents():
    given = torch.ones(2)
    with torch.inference_mode():
        born = torch.ones(2)
        given.data = torch.ones(2)
    assert given.is_inference() and not private.was_born_in_inference(given)
    assert private.was_born_in_inference(born)


def test_swapping_keeps_the_python_objects():
    first, second = torch.zeros(1), torch.ones(3, dtype=torch.int8)
    first.tag = "mine"
    private.swap_contents(first, second)
    assert (first.tolist(), first.dtype, first.tag) == ([1, 1, 1], torch.int8, "mine")
    assert second.tolist() == [0]


def test_a_wrapper_is_relabelled_and_its_payload_stays(device):
    layer = quantise(nn.Sequential(nn.Linear(8, 4)), "torchao-int8")[0]
    private.set_wrapper_device(layer.weight, device)
    assert (layer.weight.device, layer.weight.shape) == (device, (4, 8))
    assert layer.weight.qdata.is_cpu


def test_emptying_the_host_cache_finds_a_call_and_spares_live_tensors(device):
    assert hasattr(torch.accelerator, "empty_host_cache") or hasattr(torch._C, "_host_emptyCache")
    kept = torch.ones(4).pin_memory()
    private.empty_host_cache()
    assert kept.is_pinned() and kept.tolist() == [1] * 4


def test_a_checkpoints_recomputation_is_in_backward():
    seen = []

    def function(x):
        seen.append(private.in_backward())
        return x.sin()

    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    assert seen == [False, True] and not private.in_backward()


@pytest.mark.parametrize("fails", [False, True])
def test_the_callback_comes_after_a_backward_unless_it_fails(fails):
    events = []

    def on_last_gradient(_):
        events.append("last gradient")
        if fails:
            raise KeyError

    x = torch.ones(1, requires_grad=True)
    x.register_hook(on_last_gradient)
    y = x.sin()
    y.register_hook(lambda _: private.call_after_backward(lambda: events.append("end")))
    with contextlib.suppress(KeyError):
        y.backward()
    assert events == ["last gradient"] + ["end"] * (not fails)


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_says_whether_it_retains_its_graph(retains):
    seen, y = [], torch.ones(1, requires_grad=True) * 2
    y.register_hook(lambda _: seen.append(private.backward_retains_graph()))
    y.backward(retain_graph=retains)
    assert seen == [retains]


def test_autograd_numbers_its_nodes_in_order():
    older = torch.ones(1, requires_grad=True).sin()
    mark = private.next_node_number()
    newer = older.sin()
    assert private.node_number(older.grad_fn) < mark == private.node_number(newer.grad_fn)


def test_the_innermost_saved_tensor_hooks():
    hooks = torch.autograd.graph.saved_tensors_hooks
    assert private.innermost_saved_tensor_hooks() is None
    with hooks(abs, repr), hooks(str, len):
        assert private.innermost_saved_tensor_hooks() == (str, len)


def test_operators_as_a_dispatch_mode_sees_them():
    seen = []

    class Watching(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                inputs = {t.untyped_storage().data_ptr() for t in args if torch.is_tensor(t)}
                is_new = result.untyped_storage().data_ptr() not in inputs
                assert private.gives_new_memory(func) == is_new, func
            seen.append(func)
            return result

    x = torch.ones(2, 3)
    with Watching():
        x.t().reshape(6).add_(1).sum().item()
    assert torch.ops.aten._unsafe_view.default in seen and seen[-1] is private.READ_SCALAR


def test_fused_attention_is_attention_and_saves_no_scores():
    query, key, value = torch.randn(3, 1, 2, 64, 4, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
        output = private.fused_attention(query, key, value, None)
    torch.testing.assert_close(output, (query @ key.mT / 2).softmax(-1) @ value)
    assert max(sizes) < 64 * 64


def test_trees():
    tree = {"a": (torch.ones(1), None), "b": [2]}
    assert private.tree_leaves(private.tree_map_only(torch.Tensor, len, tree)) == [1, None, 2]


def test_hooks_are_removed_without_their_handles():
    module, calls = nn.Linear(1, 1), []
    for hook in (lambda *_: calls.append("theirs"), print):
        module.register_forward_pre_hook(hook)
        module.register_forward_hook(hook, always_call=hook is print)
        module.register_state_dict_pre_hook(hook)
        module.register_load_state_dict_pre_hook(hook)
    private.remove_hooks(module, lambda hook: hook is print)
    module.load_state_dict(module.state_dict())
    module(torch.ones(1))
    assert calls == ["theirs"] * 4 and not module._forward_hooks_always_called
    assert sum(len(hooks) for key, hooks in vars(module).items() if key.endswith("hooks")) == 4


def test_a_compiled_call_takes_the_place_of_the_whole_call():
    module = nn.Identity()
    assert private.compiled_call(module) is None
    module.compile()
    assert private.compiled_call(module) is not None
    private.set_compiled_call(module, lambda x: x + 1)
    assert module(1) == 2


def test_an_optimizers_step_hooks():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    optimizer.register_step_pre_hook(print)
    assert list(private.step_pre_hooks(optimizer)) == [print]


def test_a_bare_step_runs_no_hook_and_no_scheduler_sees_it():
    weight, calls = nn.Parameter(torch.ones(1)), []
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    weight.grad = torch.ones(1)
    private.bare_step(optimizer)
    assert weight.item() == 0 and calls == []
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        scheduler.step()
    vars(optimizer).update(private.no_step_hooks())
    optimizer.step()
    assert calls == []


def test_two_step_hooks_become_the_innermost():
    optimizer, calls = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    before = optimizer.register_step_pre_hook(lambda *_: calls.append(2))
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    optimizer.register_step_post_hook(lambda *_: calls.append(4))
    after = optimizer.register_step_post_hook(lambda *_: calls.append(3))
    private.make_step_pre_hook_last(optimizer, before)
    private.make_step_post_hook_first(optimizer, after)
    optimizer.step()
    assert calls == [1, 2, 3, 4]


def test_only_a_reentrant_checkpoints_backward_ends_inside_another():
    inner, outer, seen = nn.Linear(1, 1, False), nn.Linear(1, 1, False), []

    def hook(_):
        private.call_after_backward(lambda: seen.append(private.is_in_nested_backward()))

    for layer in (inner, outer):
        layer.weight.register_post_accumulate_grad_hook(hook)
    assert list(private.post_accumulate_hooks(inner.weight).values()) == [hook]
    checkpoint(inner, outer(torch.ones(1)), use_reentrant=True).backward()
    assert seen == [True, False]


def test_a_cast_of_a_weight_that_learns_leads_back_to_it():
    weight = nn.Parameter(torch.ones(2, 2))
    assert private.cast_from(weight.bfloat16()) is private.cast_from(weight.half().t()) is weight
    others = (weight, weight * 2, (weight * 2).half(), weight.half() * 2)
    assert [private.cast_from(other) for other in others] == [None] * 4


def test_the_innermost_saved_tensor_hooks_are_replaced_and_their_owner_pops_ours():
    with torch.autograd.graph.saved_tensors_hooks(id, id):
        private.replace_saved_tensor_hooks((len, len))
        assert private.innermost_saved_tensor_hooks() == (len, len)
    assert private.innermost_saved_tensor_hooks() is None


def test_the_steps_that_are_under_way_are_counted():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    parameters, counts = list(nn.Linear(1, 1).parameters()), []
    other, optimizer = torch.optim.SGD(parameters), Child(parameters)
    for asked in (optimizer, other):
        optimizer.register_step_pre_hook(
            lambda *_, o=asked: counts.append(private.steps_under_way(o))
        )
    optimizer.step()
    assert counts == [1, 0, 2, 0]


def test_a_module_is_being_called_only_inside_its_call():
    outer, seen = nn.Sequential(nn.Identity(), nn.Identity()), []

    def look(*_):
        seen.append([private.is_being_called(id(module)) for module in outer.modules()])

    outer[1].register_forward_hook(look)
    outer(None), look()
    assert seen == [[True, False, True], [False] * 3]


def test_the_contexts_that_decide_whether_a_class_is_asked():
    class Lying(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return 7

    tensor = torch.ones(2)
    tensor.__class__ = Lying
    with private.as_stored():
        assert tensor.numel() == 2
        with private.as_scripts_see():
            assert tensor.numel() == 7


def test_what_is_made_outside_a_transform_has_memory():
    def function(x):
        with private.plain_tensors():
            assert torch.ones(1).data_ptr() and not private.allows_saved_tensor_hooks()
        return x.sum()

    torch.func.grad(function)(torch.ones(1))
    assert private.allows_saved_tensor_hooks()


def test_a_conversion_of_a_parent_reaches_a_childs_override():
    parent, seen = nn.Sequential(nn.Linear(2, 2)), []
    vars(parent[0])[private.CONVERT] = lambda convert: seen.append(convert(torch.ones(1)).dtype)
    assert parent.half()[0].weight.dtype == torch.float32 and seen == [torch.float16]


def test_a_hook_finds_the_loss_and_the_hooks_and_a_scaler_says_if_it_is_in_use():
    weight, seen, scaler = torch.ones(2, requires_grad=True), [], torch.amp.GradScaler("cpu")
    weight.register_hook(hook := lambda _: seen.extend(private.running_losses()))
    assert not private.has_scaled(scaler) and private.running_losses() == []
    (loss := scaler.scale(weight.sum())).backward()
    assert seen == [loss] and private.has_scaled(scaler)
    assert list(private.gradient_hooks(weight).values()) == [hook]
