"""The two ways to run the solver on a batch of problems: compiled whole, or stepped from Python."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxclf._tuning import svc as tuning
from jaxclf._tuning.svc import Plan
from jaxclf.svc import _working_set
from jaxclf.svc._operators import Operator
from jaxclf.svc._optimality import is_free
from jaxclf.svc._qp import Problem
from jaxclf.svc._working_set import State

Advance = Callable[[Problem, State, int], State]
"""Runs a batch of problems for at most so many working sets each."""


def compiled(shared: Operator | None, stacked: Operator | None, plan: Plan) -> Advance:
    """For operators on the device: one that all problems share, or a stack of one for each."""

    def advance(problems: Problem, states: State, most_sets: int) -> State:
        is_small = np.size(problems.gradient) <= tuning.COMPILED_SOONER_UP_TO
        program = _compiles_sooner if is_small else _runs_faster
        return jax.device_get(program(shared, stacked, problems, states, most_sets, plan))

    return advance


def _advance(
    shared: Operator | None,
    stacked: Operator | None,
    problems: Problem,
    states: State,
    most_sets: int,
    plan: Plan,
) -> State:
    def advance(one: tuple[Any, Problem, State]) -> State:
        operator, problem, state = one
        return _working_set.run(shared or operator, problem, state, plan, most_sets)

    return for_each(advance, (stacked, problems, states), plan.lockstep)


# Only jax 0.10, the last for Python 3.11, still has XLA's older code generator.
_OLDER_GENERATOR = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
)
_compiles_sooner = jax.jit(_advance, static_argnames="plan", compiler_options=_OLDER_GENERATOR)
_runs_faster = jax.jit(_advance, static_argnames="plan")


def for_each(function: Callable[[Any], Any], batch: Any, lockstep: int) -> Any:
    """Map over a batch, so many problems side by side."""
    together = min(lockstep, len(jax.tree.leaves(batch)[-1]))
    return lax.map(function, batch, batch_size=together if together > 1 else None)


def stepped(operators: Sequence[Operator], easy: bool) -> Advance:
    """For operators on the host. Each call takes one step of each unfinished problem."""

    def advance(problems: Problem, states: State, most_sets: int) -> State:
        results = []
        for p, operator in enumerate(operators):
            problem, state = jax.tree.map(lambda leaf, p=p: leaf[p], (problems, states))
            if _working_set.unfinished(problem, state):
                n_free = np.count_nonzero(is_free(state.x, problem.lower, problem.upper))
                plan = tuning.stepped_plan(len(state.x), int(n_free), easy)
                state = jax.device_get(_working_set.step(operator, problem, state, plan))
            results.append(state)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    return advance
