"""The transformer block, the GRU and the LSTM in JAX, for every twin that has one.

Import it only where JAX is raced. Recurrent layers take time first, and do the products of their
inputs ahead, for all the steps.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def block(params, x, steps, heads):
    """Causal, with no biases. x is (batch * steps, width), on which XLA's products are quickest."""
    (scales, qkv, out, up, down), width = params, x.shape[1]
    joined = (layer_norm(x, scales[0]) @ qkv).reshape(-1, steps, 3, heads, width // heads)
    q, k, v = joined.transpose(2, 0, 3, 1, 4)
    scores = q @ k.swapaxes(-1, -2) * (width // heads) ** -0.5
    weights = jax.nn.softmax(jnp.where(np.tri(steps, dtype=bool), scores, -jnp.inf))
    x = x + (weights @ v).swapaxes(1, 2).reshape(-1, width) @ out
    return x + jax.nn.gelu(layer_norm(x, scales[1]) @ up, approximate=False) @ down


def gru(params, xs, every_step=True):
    """The output of every step, or of the last alone."""
    by_x, by_h, (x_bias, h_bias) = params

    def step(h, ahead):
        of_x, of_h = jnp.split(ahead, 3, axis=1), jnp.split(h @ by_h + h_bias, 3, axis=1)
        reset, keep = sigmoid(of_x[0] + of_h[0]), sigmoid(of_x[1] + of_h[1])
        new = jnp.tanh(of_x[2] + reset * of_h[2])
        h = new + keep * (h - new)
        return h, h if every_step else None

    last, outputs = jax.lax.scan(step, _zeros(xs, by_h), xs @ by_x + x_bias)
    return outputs if every_step else last


def lstm(params, xs):
    by_x, by_h, biases = params

    def step(state, ahead):
        h, c = state
        enter, forget, new, leave = jnp.split(ahead + h @ by_h, 4, axis=1)
        c = sigmoid(forget) * c + sigmoid(enter) * jnp.tanh(new)
        h = sigmoid(leave) * jnp.tanh(c)
        return (h, c), h

    zeros = _zeros(xs, by_h)
    return jax.lax.scan(step, (zeros, zeros), xs @ by_x + biases.sum(0))[1]


def _zeros(xs, by_h):
    return jnp.zeros((xs.shape[1], len(by_h)), xs.dtype)
