"""Everything that a program may apply, by name. The compiler and the server read the same tables.

Nothing here can reach a file, the network or an attribute of its caller's choosing.
"""

import builtins
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np

from tensorloft._values.tensors.dtypes import DTYPES


def _from(module: object, prefix: str, listed: str) -> dict[str, Callable[..., Any]]:
    return {prefix + name: operator.attrgetter(name)(module) for name in listed.split()}


_ARITHMETIC: Final = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor"

OPERATORS: Final = _from(operator, "", f"{_ARITHMETIC} neg pos invert not_ truth eq ne lt le gt ge")
UPDATES: Final = _from(
    operator, "", " ".join(f"i{name.rstrip('_')}" for name in _ARITHMETIC.split())
)
"""As `+=` and its kin, on a copy."""

PLAIN_DTYPES: Final[Mapping[str, np.dtype[Any]]] = {
    name: row.numpy for name, row in DTYPES.items() if row.kind == "plain"
}
ABSTRACT_DTYPES: Final = _from(
    np, "", "number integer signedinteger unsignedinteger inexact floating complexfloating"
)

FUNCTIONS: Final[Mapping[str, Callable[..., Any]]] = {
    **_from(builtins, "", "abs all any bool complex divmod float format int max min pow range"),
    **_from(builtins, "", "round slice sorted str"),
    **_from(
        math,
        "math.",
        """acos asin atan atan2 ceil copysign cos cosh erf exp expm1 fabs factorial floor gcd hypot
        isclose isfinite isinf isnan isqrt log log10 log1p log2 pow prod sin sinh sqrt tan tanh
        trunc""",
    ),
    **_from(
        np,
        "np.",
        # Elementwise; reductions and searches; shapes; new arrays; linear algebra; types.
        """abs add angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh around bitwise_and
        bitwise_or bitwise_xor cbrt ceil clip conj copysign cos cosh divide equal exp exp2 expm1
        fabs floor floor_divide fmax fmin fmod greater greater_equal hypot imag invert isclose
        isfinite isinf isnan isneginf isposinf less less_equal log log10 log1p log2 logaddexp
        logical_and logical_not logical_or logical_xor maximum minimum mod multiply nan_to_num
        negative not_equal power real reciprocal rint round sign signbit sin sinh sqrt square
        subtract tan tanh trunc where

        all allclose amax amin any argmax argmin argsort argwhere array_equal average bincount
        corrcoef count_nonzero cov cumprod cumsum diff flatnonzero histogram max mean median min
        nanargmax nanargmin nanmax nanmean nanmedian nanmin nanstd nansum nanvar nonzero percentile
        prod ptp quantile searchsorted sort std sum unique unravel_index var

        append array_split atleast_1d atleast_2d broadcast_to concatenate diag diagonal expand_dims
        flip hstack moveaxis ndim ravel repeat reshape roll shape size split squeeze stack swapaxes
        take take_along_axis tile transpose tril triu vstack

        arange array asarray ascontiguousarray copy eye full full_like identity linspace ones
        ones_like zeros zeros_like

        cross dot einsum inner kron matmul outer tensordot trace vdot linalg.cholesky linalg.cond
        linalg.det linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv linalg.matrix_power
        linalg.matrix_rank linalg.norm linalg.pinv linalg.qr linalg.slogdet linalg.solve linalg.svd
        linalg.svdvals

        dtype finfo iinfo issubdtype result_type""",
    ),
    **{f"np.{name}": dtype.type for name, dtype in PLAIN_DTYPES.items()},
}
"""Applied to their operands once every tensor among those is loaded."""

TREE_FUNCTIONS: Final = _from(builtins, "", "dict enumerate len list reversed sum tuple zip")
"""Built-in functions that the server has its own versions of, which load no more than they must."""

STRUCTURAL: Final = frozenset(
    """constant identity make_tuple make_list getitem attribute path follow contains is_none
    sequence unpack unchain .keys .values .items .get""".split()  # noqa: SIM905
)
"""The other primitives that the server defines. They move tensors about without loading them."""

METHODS: Final = frozenset(
    f".{name}"
    for name in """all any argmax argmin argsort astype clip conj copy cumprod cumsum diagonal dot
    flatten item max mean min nonzero prod ravel repeat reshape round squeeze std sum swapaxes take
    tolist trace transpose var

    endswith lower removeprefix removesuffix replace split startswith""".split()  # noqa: SIM905
)
"""Of arrays, and of the strings that are a tree's keys. The first operand is the receiver."""

KEYWORDS: Final = frozenset(
    """a_max a_min abs_tol atol axes axis axis1 axis2 bins compute_uv copy ddof decimals default
    density dtype endpoint equal_nan fill_value full_matrices k keepdims kind max method min
    minlength n nan ndigits neginf num offset optimize ord order posinf q range rel_tol
    return_counts reverse rtol shape shift side start step stop strict tol weights""".split()  # noqa: SIM905
)
"""`out` would write in place, and a ufunc's `where` would leave memory as it was found."""

NAMES: Final = frozenset({*OPERATORS, *UPDATES, *FUNCTIONS, *TREE_FUNCTIONS, *STRUCTURAL, *METHODS})
