"""What a Placer does under `parallel`, around its transitions and its optimizers' steps."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from placement.errors import StateError
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.state import RUNNING, Parallel, Place, State, States
from placement.plan.stepping import learns
from placement.runtime.libraries import overrides, wrappers
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.libraries.torch_private import as_stored, own_parameters, tree_leaves
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.components import Components, LifeStage, modules_in
from placement.runtime.modules.inventory import ComponentInventory, Inventory, scan
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.offload import kinds
from placement.runtime.offload.on_demand import OnDemand
from placement.runtime.parallel import saving, sharding
from placement.runtime.parallel.guards import NoSecondDDP, ShardGuards
from placement.runtime.parallel.outside_modules import OutsideModules
from placement.runtime.parallel.outside_optimizers import OutsideOptimizers
from placement.runtime.parallel.ranks import Ranks
from placement.runtime.parallel.replicas import Replicas
from placement.runtime.parallel.same_model import SameModel
from placement.runtime.transition import away_marks
from placement.runtime.transition.engine import Engine


class DataParallel:
    """Shards one Placer's components as phases first need them, and keeps the rest alike.

    A sharded component stays so, also after `close`: no rank has room for it whole.
    """

    def __init__(
        self,
        plan: PlanConfig,
        ranks: Ranks,
        engine: Engine,
        components: Components,
        verifier: ReleaseVerifier,
    ) -> None:
        self._plan, self._ranks, self._engine, self._components = plan, ranks, engine, components
        self._verifier = verifier
        self._shards = plan.across_ranks is Parallel.SHARD
        self._replicas = Replicas(
            ranks, engine.accelerator, self._meet, self._whole_weights, overlaps=not self._shards
        )
        self._same_model = SameModel(ranks, engine.accelerator, self._meet)
        self._outside = OutsideModules()
        self._outside_optimizers = OutsideOptimizers(self._meet)
        self._name = ranks.meet("name its Placer", uuid.uuid4().hex)[0]
        self._steps = 0
        self._replaced: dict[int, weakref.ref[torch.Tensor]] = {}
        """By id, the whole weights that shards have taken the place of."""
        self._shard_slots = weakref.WeakKeyDictionary[torch.nn.Module, list[str]]()
        """Where the shards are. While a block runs, FSDP2 puts plain weights there."""
        self._with_shards = weakref.WeakSet[Any]()
        """The attached optimizers and EMAs that have shards."""
        self._managed: Collection[str] = ()
        """The components that another library places."""
        self._undo = contextlib.ExitStack()

    def _meet(self, action: str, fact: Any = None) -> list[Any]:
        """A rank that has skipped a step has other weights, so that is part of every meeting.

        So is the Placer. Two may have models of one shape, whose collectives would pair up.
        """
        answers = self._ranks.meet(f"{action} after {self._steps} steps", (self._name, fact))
        for rank, (name, _) in enumerate(answers):
            if name != answers[0][0]:
                raise StateError(
                    f"rank {rank} is at another Placer than rank 0, to {action}. Run the models in "
                    "the same order on every rank, or give them all to one Placer."
                )
        return [fact for _, fact in answers]

    # Transitions.

    def before_phase(self, label: str) -> None:
        if self._shards:
            self._meet(f"enter the phase {label!r}")

    @contextlib.contextmanager
    def around_transition(self) -> Iterator[None]:
        self._replicas.let_go_of_buckets()
        try:
            yield
        finally:
            with as_stored():
                inventory = self._engine.inventory()
                self._managed = [n for n, c in inventory.components.items() if c.manager]
                self._note_shard_slots(inventory)
                outside_weights = self._outside_weights(inventory)
                self._replicas.arrange(_travelling(inventory), outside_weights)
                in_use = self._in_use(inventory)
                components = inventory.components.values()
                has_new_weights = self._outside.look_for(outside_weights, components)
                outside = self._outside.inventories(components)
                self._same_model.watch_statistics([c for c in in_use if c.learning({})] + outside)
        with as_stored():
            if has_new_weights:
                self._same_model.share_all(outside)
            if self._replicas.make_alike(self._set_to_learn(inventory)):
                self._make_same(in_use)

    def _in_use(self, inventory: Inventory) -> list[ComponentInventory]:
        """Those that run or learn. One rank alone may have loaded any other, to sample."""
        found = []
        for name, component in inventory.components.items():
            state = self._engine.intent.get(name, State())
            if not component.manager and (state.place in RUNNING or learns({name: state})):
                found.append(component)
        return found

    def _make_same(self, components: list[ComponentInventory]) -> None:
        self._engine.release_what_was_read()
        self._same_model.share_all(components)
        self._engine.release_what_was_read()

    def _set_to_learn(self, inventory: Inventory) -> list[torch.Tensor]:
        """Those that the states in force train. One rank may sample alone before any does."""
        idle: set[int] = set()
        for name, component in inventory.components.items():
            if not learns({name: self._engine.intent.get(name, State())}):
                idle.update(id(ref.tensor) for ref in component.parameters)
        weights = self._whole_weights()
        return [weight for weight in weights if weight.requires_grad and id(weight) not in idle]

    def _weights(self) -> dict[torch.Tensor, None]:
        """Those of the components and of the attached optimizers, less what others manage."""
        found: dict[torch.Tensor, None] = {}
        left_out: set[torch.Tensor] = set()
        for name, item in self._components.items():
            for module in modules_in(item):
                if name in self._managed:
                    left_out.update(module.parameters())
                found.update(dict.fromkeys(module.parameters()))
        for optimizer in self._engine.attached.own_optimizers():
            found.update(dict.fromkeys(parameters_of(optimizer)))
        return {weight: None for weight in found if weight not in left_out}

    def _whole_weights(self) -> list[torch.Tensor]:
        slots = self._shard_slots.items()
        sharded = {id(own_parameters(holder).get(key)) for holder, keys in slots for key in keys}
        return [w for w in self._weights() if id(w) not in sharded and not is_dtensor(w)]

    def _note_shard_slots(self, inventory: Inventory) -> None:
        self._shard_slots.clear()
        for component in inventory.components.values():
            for ref in component.parameters:
                if is_dtensor(ref.tensor):
                    self._shard_slots.setdefault(ref.holder, []).append(ref.key)

    def _outside_weights(self, inventory: Inventory) -> list[torch.Tensor]:
        inside = {ref.tensor for each in inventory.components.values() for ref in each.parameters}
        return [weight for weight in self._whole_weights() if weight not in inside]

    # Components.

    def refuse_wrappers(self, inventory: Inventory) -> None:
        for component in inventory.components.values():
            if guard := NoSecondDDP.among(component.hook_sets):
                guard.close()
            if not component.manager:
                NoSecondDDP(component, self._before_forward)

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._replicas.watch()

    def take_in(self, inventory: Inventory) -> None:
        """Refuse now what sharding would refuse later, and see to saving."""
        for component in inventory.components.values():
            if self._is_to_be_sharded(component):
                sharding.weights_to_shard(inventory, component)
            if not component.is_sharded:
                train = self._plan.train_states(self._components).get(component.name, State())
                in_use = self._verifier.source_of(component) if train.needs_checkpoint else None
                save = functools.partial(saving.save_replica, self._ranks, in_use)
                self._set_saver(component, save)
            elif ShardGuards.among(component.hook_sets) is None:  # An earlier Placer sharded it.
                self._guard_shards(component)

    def _set_saver(self, component: ComponentInventory, save: Callable[..., Any] | None) -> None:
        with self._beneath_marks(component):
            for root in component.roots:
                overrides.remove(root, self)
                if save and hasattr(type(root), "save_pretrained"):
                    overrides.add(root, "save_pretrained", save, self)

    @contextlib.contextmanager
    def _beneath_marks(self, component: ComponentInventory) -> Iterator[None]:
        """For our overrides. Those of the marks must be on top, to come off at each transition."""
        with as_stored():
            away_marks.lift([component])
            try:
                yield
            finally:
                away_marks.put_on([component], self._engine.accelerator)

    def _is_to_be_sharded(self, component: ComponentInventory) -> bool:
        train = self._plan.train_states(self._components).get(component.name, State())
        return self._plan.shards(component.name, train) and not component.is_sharded

    def shard_for(self, states: States, not_needed: Collection[str]) -> None:
        """Shard what these states run or load for the first time. A transition must follow."""
        for name in self._components if self._shards else ():
            place = states.get(name, State()).place
            is_lazy = self._components.stages.get(name) is LifeStage.LAZY
            if place in RUNNING or (is_lazy and place is Place.HOST and name not in not_needed):
                with plain_mode():
                    if self._is_to_be_sharded(scan(name, modules_in(self._components[name]))):
                        self._shard(name)

    def _shard(self, name: str) -> None:
        inventory, card = self._engine.inventory(), self._engine.accelerator
        component = inventory.components[name]
        train = self._plan.train_states(self._components)[name]
        blocks = sharding.weights_to_shard(inventory, component)
        wholes = [weight for _, weights in blocks for weight in weights]
        if not wholes:
            return
        self._meet(f"shard {len(wholes)} weights of {name!r}")
        self._make_same([component])
        inventory = self._engine.inventory()  # That may have read weights back.
        component = inventory.components[name]
        away_marks.lift([component])
        self._replaced.update({id(weight): weakref.ref(weight) for weight in wholes})
        logger.info("%r: %d weights are sharded over %d ranks", name, len(wholes), self._ranks.size)
        del wholes
        sharding.shard(inventory, component, blocks, train.stream_blocks or 0, self._ranks, card)
        self._guard_shards(scan(name, component.given))

    def _guard_shards(self, component: ComponentInventory) -> None:
        from torch.distributed.tensor.experimental import implicit_replication

        from placement.runtime.parallel.early_refusal import guard_torch_save

        guard_torch_save()
        # Clipping and the like then take whole weights beside shards.
        self._undo.enter_context(implicit_replication())
        save = functools.partial(saving.save_sharded, self._ranks, component.name)
        self._set_saver(component, save)
        with self._beneath_marks(component):
            ShardGuards(component, self._meet)

    # Optimizers.

    def _refuse_replaced(self, weights: Iterable[torch.Tensor]) -> None:
        if any(self._replaced.get(id(weight), lambda: None)() is weight for weight in weights):
            raise StateError(
                "these parameters were taken before the model was sharded, and it no longer uses "
                "them. Build the optimizer and the EMA after placer.apply('train')."
            )

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Any optimizer is about to step, which may have nothing to do with us."""
        stepped = parameters_of(optimizer)
        self._refuse_replaced(stepped)
        # Listing the weights takes a while, and a script may have an optimizer for each of them.
        is_ours = self._engine.attached.is_own(optimizer) and not self._managed
        if not is_ours and self._weights().keys().isdisjoint(stepped):
            self._outside_optimizers.note_step(optimizer)
            return
        _refuse_line_search(wrappers.inner_optimizer(optimizer) or optimizer)
        with as_stored():
            due = [weight for weight in stepped if weight.requires_grad and weight.grad is not None]
            self._replicas.refuse_unaveraged([w for w in due if not is_dtensor(w)], is_ours)
            self._outside_optimizers.refuse_unaveraged()
            self._same_model.share_statistics()
        self._steps += 1

    def before_attach(self, optimizer: Any, averaged: Collection[torch.Tensor]) -> None:
        """`optimizer` may also be an EMA, of the weights that are `averaged`."""
        weights = [*parameters_of(optimizer), *averaged]
        self._refuse_replaced(weights)
        inner = wrappers.inner_optimizer(optimizer)
        if not any(map(is_dtensor, weights)) or (inner or optimizer) in self._with_shards:
            return
        self._with_shards.add(inner or optimizer)
        if inner is not None:
            inner.register_state_dict_post_hook(_adopt_state)
        elif hasattr(optimizer, "save_pretrained"):
            save = functools.partial(saving.save_average, self._ranks)
            overrides.add(optimizer, "save_pretrained", save, self)

    def close(self) -> None:
        self._replicas.close()
        self._undo.close()
        for component in self._engine.inventory().components.values():
            if guard := NoSecondDDP.among(component.hook_sets):
                guard.close()
            if guards := ShardGuards.among(component.hook_sets):
                with self._beneath_marks(component):
                    guards.close()
            if not component.is_sharded:
                self._set_saver(component, None)


def _refuse_line_search(optimizer: torch.optim.Optimizer) -> None:
    if any(group.get("line_search_fn") for group in optimizer.param_groups):
        raise StateError(
            "a line search follows each rank's own loss, so the replicas would drift apart. "
            "Remove line_search_fn, or train in one process."
        )


def _adopt_state(_: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """State that we have loaded or moved may be a plain DTensor."""
    from placement.runtime.parallel.shard_tensor import adopt

    for value in filter(is_dtensor, tree_leaves(state)):
        adopt(value)


def _travelling(inventory: Inventory) -> set[int]:
    """The ids of the weights that change device within a phase."""
    found = kinds.streamed(inventory.components.values())
    for component in inventory.components.values():
        if OnDemand.among(component.hook_sets):
            found |= {id(ref.tensor) for ref in component.parameters} - component.adapters.keys()
    return found
