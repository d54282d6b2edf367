"""Compile the solver's programs sooner."""

import functools

import jax

# jax 0.10, the last for Python 3.11, compiles over a third faster with its older code generator,
# and the solver runs as fast; predictions do not. Later versions refuse the option.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

driver_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)
"""``jax.jit`` for a function that is only ever called from the host, never inside a trace."""
