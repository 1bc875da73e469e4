"""Expressions for the shape rules."""


def parse(text):
    rows = (row.strip() for line in text.splitlines() for row in line.split(" ; "))
    return [row for row in rows if row]


#: The last size is known whatever the rank.
AT_ANY_RANK = parse("""
dense(x[..., None, None], h) + jnp.expand_dims(jnp.expand_dims(dense(y, h), 1), 1)
x + y ; x * 2 ; x > 0 ; dense(x, 1) * x ; dense(x, h) + dense(y, h) ; x * y[..., :1] ; mystery * dense(x, 6)
x + jnp.zeros((1, 1, x.shape[-1])) ; x[..., None] * jnp.arange(h) ; x[:, None] * jnp.arange(7)[None, :]
jnp.concatenate([x, y] if h != 2 else [x], -1) ; x.reshape((-1, h) if k != 2 else (-1, 1, 2))
lax.dot_general(x, jnp.ones((x.shape[-1], h)), (((x.ndim - 1,), (0,)), ((), ()))) ; x[..., None].sum(x.ndim - 1)
jnp.concatenate([x, y], axis=x.ndim - 1) ; jnp.split(dense(x, 2 * h), 2, x.ndim - 1)[0]
jnp.where(x > 0, x, 0.0) ; jnp.clip(x, min=0) ; jnp.maximum(x, y) ; jnp.add(x, y) ; lax.select(x > 0, x, y)
lax.clamp(0.0, x, 1.0) ; jnp.broadcast_arrays(x, dense(x, 1))[1] ; x.astype('int32') ; x.copy() ; x.real
lax.stop_gradient((x, dense(x, h)))[1] ; jnp.cumsum(x, axis=0) ; x.cumsum() ; jnp.sort(x) ; nn.glu(x)
x.at[..., 0].set(1.0) ; x.at[0].max(1.0) ; x.at[..., :1].get() ; x.max(-1, keepdims=True)
jnp.zeros(x.shape) ; jnp.ones((h, k)) ; jnp.full(3, 0.0) ; jnp.zeros_like(x) ; jnp.full_like(x, 1, shape=(h,))
jnp.arange(h) ; jnp.arange(1, h + 1) ; jnp.arange(0, h, 2) ; jnp.arange(h, 0, -1) ; jnp.linspace(0, 1, h)
jnp.eye(h, k) ; jnp.identity(h) ; jnp.array([1, 2, 3]) ; jnp.asarray(x) ; jnp.array([[1.0], [2.0]]) ; jnp.array([x, y])
jnp.meshgrid(jnp.arange(h), jnp.arange(k))[0] ; jnp.meshgrid(jnp.arange(h), jnp.arange(k), indexing='ij')[1]
jax.nn.one_hot(x.astype('int32'), h) ; jnp.atleast_2d(dense(x, h)) ; jnp.atleast_1d(dense(x, h)) ; jnp.zeros(jnp.shape(x))
jax.random.normal(key, x.shape) ; jax.random.bernoulli(key, x) ; jax.random.uniform(key, shape=(h,))
jax.random.categorical(key, x[..., None]) ; jax.random.permutation(key, x.shape[-1])
jnp.broadcast_to(x, (h, *x.shape)) ; lax.broadcast(dense(x, k), (h,))
lax.broadcasted_iota('int32', (k, h), 1) ; lax.broadcasted_iota('int32', shape=x.shape, dimension=0)
jax.image.resize(x, (*x.shape[:-1], h), 'nearest')
x.reshape(*x.shape[:-1], h, -1) ; x.reshape(x.shape[0], -1) ; x.reshape(-1)
dense(x, h).reshape((x.shape[0], -1)) ; x.reshape(-1, x.shape[-1]) ; jnp.reshape(x, (-1, h)) ; x.ravel()
x.reshape(-1, 1).reshape(x.shape)
dense(x.reshape(-1, x.shape[-1]), h).reshape(*x.shape[:-1], -1) ; dense(x, h * k).reshape(*x.shape[:-1], h, -1)
(z := dense(x, h * k).reshape(*x.shape[:-1], h, k)).reshape(*z.shape[:-2], -1)
(z := dense(x, h * k).reshape(x.shape[:2] + (h, k))).reshape(z.shape[:2] + (-1,))
(z := dense(x, h * k).reshape(x.shape[0], -1, h, k).transpose(0, 2, 1, 3)).reshape(z.shape[0], h, z.shape[2], -1)
lax.collapse(x, 0) ; x.flatten() ; jnp.zeros(x.size)
x.transpose(0, 2, 1) ; jnp.transpose(x, (1, 0)) ; x.swapaxes(-1, -2) ; x.mT ; jnp.moveaxis(x, -1, -2)
jnp.moveaxis(x, -3, -1) ; jnp.expand_dims(x, -1) ; jnp.expand_dims(x, 0) ; jnp.expand_dims(x, (-3, -2))
jnp.expand_dims(x, axis=(0, -1)) ; x[..., None].squeeze(-1) ; dense(x, 5)[..., None].squeeze()
x[None] ; x[..., None, :] ; x[:, None, :] ; x[0] ; x[:, 0, :] ; x[:, 1:, :] ; x[..., 0]
x[..., :h] ; x[..., h:] ; x[..., -h:] ; x[..., :-h] ; x[..., h : h + k] ; x[..., h:k] ; x[..., 1:-1] ; x[..., ::-1]
x[..., ::2] ; x[..., 1::2] ; x[..., ::h] ; x[..., : x.shape[-1] // 2] ; x[..., -x.shape[-1] // 2 :] ; x[:, :]
dense(x, 7)[..., 5:1:-2] ; dense(x, 7)[..., 0:3] ; x[..., jnp.arange(h)] ; jnp.ones((h, k))[x.astype('int32')]
x[jnp.arange(h), jnp.arange(h), :] ; x[:, None, None, :] ; x[::-1]
jnp.take(jnp.ones((h, k)), x.astype('int32'), axis=0) ; x.take(jnp.arange(h), -1) ; jnp.take(x, jnp.arange(h))
jnp.take_along_axis(x, dense(x, h).astype('int32'), axis=-1) ; lax.top_k(x, 2)[0]
lax.dynamic_slice(x, (0, 0), (1, 2)) ; lax.dynamic_slice_in_dim(x, 0, 2, -1) ; lax.slice_in_dim(x, 1, None, axis=-1)
lax.index_in_dim(x, 0, -1) ; lax.dynamic_index_in_dim(x, 0, -2, False)
jnp.concatenate([x, dense(x, h), y], axis=-1) ; jnp.concatenate((x, y), -2)
jnp.concatenate([jnp.zeros((x.shape[0], 1, x.shape[-1])), x], axis=1) ; jnp.append(x, y, -1)
jnp.concatenate(jnp.stack([x, y, x]), axis=-1) ; jnp.concatenate([x[..., :h], x[..., h:]], -1) ; jnp.stack([x, y]) ; jnp.stack([x, y, x], axis=-1) ; jnp.stack([x, y], -2)
jnp.stack([dense(x, h), dense(y, h)], axis=0).sum(0) ; jnp.vstack([dense(x, h), dense(y, h)])
jnp.split(x, 2, axis=-1)[0] ; jnp.split(dense(x, 3 * h), 3, -1)[2] ; jnp.split(x, [1, h + 1], axis=-1)[1]
jnp.array_split(x, 3, -1)[1] ; jnp.unstack(dense(x, 2)[..., None], axis=-2)[0]
jnp.tile(x, 2) ; jnp.tile(x, (h, 1, k)) ; jnp.tile(jnp.ones((1, 1, k)), [x.shape[0], 1, 1])
jnp.repeat(x, h, axis=-1) ; x.repeat(h, axis=-2) ; jnp.repeat(x, h) ; jnp.repeat(x, 2, -1, total_repeat_length=h)
jnp.pad(x, 1) ; jnp.pad(x, (1, 2)) ; jnp.pad(x, ((0, 0), (1, h))) ; jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
x.sum(-1) ; jnp.max(x, (-3, -2)) ; x.std(keepdims=True)
jnp.linalg.norm(x, axis=-1, keepdims=True) ; jax.nn.logsumexp(x, -2)
jnp.diff(x) ; jnp.fft.rfft(x) ; jnp.fft.irfft(x) ; jnp.fft.fft(x, h) ; jnp.fft.fft2(x)
x @ jnp.ones((x.shape[-1], h)) ; jnp.dot(x, jnp.ones((x.shape[-1], h))) ; x @ x.mT ; jnp.matmul(x.mT, dense(x, h))
x @ jnp.ones(x.shape[-1]) ; jnp.ones(x.shape[-2]) @ x ; jnp.tensordot(x, jnp.ones((x.shape[-1], h, k)), 1)
jnp.tensordot(x, jnp.ones((h, x.shape[-1])), axes=(-1, 1)) ; jnp.outer(x, jnp.ones((h,))) ; jnp.kron(jnp.eye(h), jnp.ones((2, k)))
lax.dot_general(x, jnp.ones((x.shape[0], h)), (((0,), (0,)), ((), ())))
jnp.einsum('...i,ij->...j', x, jnp.ones((x.shape[-1], h))) ; jnp.einsum('bqd,bkd->bqk', x, y) ; jnp.einsum('ji', x)
jnp.einsum('...qd,...kd->...qk', x, y) ; jnp.einsum('b...d->...bd', x)
einops.rearrange(x, 'b t (h d) -> b h t d', h=h) ; einops.rearrange(x, pattern='... a b -> ... (a b)')
einops.rearrange(x, 'b ... -> b (...)') ; einops.rearrange(x, '... d -> ... () d 1') ; einops.rearrange([x, y], 'n a b -> a (n b)')
einops.repeat(x, '... d -> ... (d r 2)', r=k) ; einops.reduce(x, 'b (t 2) c -> b c', 'mean')
einops.einsum(x, y, '... one dim, ... two dim -> ... one two')
nn.avg_pool(x, (2, 2), (2, 2)) ; nn.max_pool(x, (2,), strides=(h,), padding='SAME')
nn.avg_pool(x, (3, 3), padding='SAME').reshape(*x.shape[:-3], -1)
lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), 'VALID')
lax.conv_general_dilated(x, jnp.ones((2, x.shape[-1], h)), (2,), 'SAME', dimension_numbers=('NWC', 'WIO', 'NWC'))
lax.conv_general_dilated(x, jnp.ones((h, x.shape[1], 2)), (1,), 'SAME')
nn.dot_product_attention(x, y, y) ; nn.dot_product_attention_weights(x, y) ; nn.make_causal_mask(x)
nn.make_attention_mask(x, dense(y, h), extra_batch_dims=1) ; nn.combine_masks(None, nn.make_causal_mask(x))
jax.tree.map(lambda a, b: dense(a + b, h), {'one': x * 1}, {'one': y})['one']
jax.tree_util.tree_map(lambda a: a[..., None], (x * 1, None))[0]
lax.cond(True, lambda a: dense(a, h), lambda a: dense(a, h), x) ; lax.switch(0, [lambda a: a * 2], x)
lax.scan(lambda c, a: (c, a), dense(x, h), x * 1)[0] ; lax.scan(lambda c, a: (c, dense(a, h)), 0, x * 1)[1]
lax.map(lambda a: dense(a, h), x * 1) ; lax.associative_scan(lambda a, b: a + b, x)
lax.fori_loop(0, 2, lambda i, a: a, x) ; lax.while_loop(lambda a: False, lambda a: a, x)
""")

#: The last size depends on the rank, and is known once that is.
AT_KNOWN_RANK = parse("""
x[:, 0] ; x[:1] ; jnp.concatenate([x, y], axis=0) ; jnp.split(x, 2, axis=0)[1] ; x.mean(1)
jnp.mean(x, axis=(1, 2)) ; x.sum(axis=0) ; x.mean(0, keepdims=True)
x - x.mean(1, keepdims=True)
jnp.concatenate([x, y], axis=1) ; jnp.concatenate([x, y]) ; jnp.split(x, 2, axis=1)[0] ; jnp.split(x, 2)[0]
x[:, 1:] ; x[:, None] ; x[:, :h] ; x[:, :, None] ; dense(x, h)[:, 1:] ; jnp.expand_dims(x, 1) ; jnp.stack([x, y], axis=1)
x[jnp.arange(h), :, 0] ; x[:, jnp.arange(h)] ; x.sum(2) ; dense(x, h)[:, None]
x.T ; x.transpose() ; x.swapaxes(0, 1) ; jnp.moveaxis(x, 1, -1) ; jnp.moveaxis(x, -1, 1) ; jnp.moveaxis(x, (0, 1), (-1, 0))
x.mean(1, keepdims=True) ; jnp.repeat(x, h, axis=1) ; nn.glu(x, 1) ; jnp.hstack([x, y]) ; x @ y.T ; jnp.dot(x.T, y.T.mT)
jnp.take(x, jnp.arange(h), axis=1) ; jax.nn.one_hot(x.astype('int32'), h, axis=1) ; jnp.expand_dims(x, (1, -1))
(z := dense(x, h * k).reshape(*x.shape[:-1], h, k)).reshape(z.shape[:2] + (-1,))
jnp.take_along_axis(x, x[:, :1].astype('int32'), 1) ; lax.dot_general(x, y, (((1,), (1,)), ((0,), (0,))))
""")

#: The last size may be unknown, but nothing false may be claimed.
HARD = parse("""
nn.max_pool(dense(x, h), (2, 2)).mean((1, 2))
jnp.stack([x, y], x.ndim - 1) ; jnp.expand_dims(x, x.ndim - 1) ; jax.nn.one_hot(x.astype("int32"), h, axis=x.ndim - 1)
x.squeeze() ; dense(x, 1).squeeze() ; x[..., h - k :] ; x[..., :: -h] ; jnp.arange(0, h, 0.5) ; jnp.sum(x, axis=k - 2)
jnp.concatenate([x, y], axis=k - 2) ; jnp.split(x, h, axis=-1)[0] ; jnp.repeat(x, h, k - 2) ; jnp.pad(x, ((1, 2),))
nn.avg_pool(z := nn.avg_pool(x, (2,)), (2,)).reshape(*z.shape[:-1], -1) ; x.reshape(x.shape[0], x.shape[-1], -1)
x[..., None] * mystery[..., None] ; jax.random.split(key, 3) ; x[True] ; jnp.atleast_2d(x) ; x[None, ..., 0, None]
""")

#: Steps that make no assumption, so that any chain of them must come out right.
STEPS = parse("""
dense(x, h) ; x[None] ; x[..., None] ; x[:, None] ; x[:, 1:] ; x[..., :k] ; x[..., 0] ; x[:, None, :] ; x[..., 1:, :]
x.T ; x.mT ; x.swapaxes(0, 1) ; x.swapaxes(1, -1) ; jnp.moveaxis(x, 0, -1) ; jnp.moveaxis(x, -1, 1) ; x.transpose(1, 0, 2)
x.sum(-2) ; x.sum(1, keepdims=True) ; x.sum(-1, keepdims=True) ; jnp.expand_dims(x, 2) ; jnp.expand_dims(x, -2)
x * jnp.ones((1, 1, 1)) ; x + jnp.ones(x.shape[-1:]) ; x - x.mean(-2, keepdims=True) ; jnp.tile(x, (2, 1, 1))
x.reshape(*x.shape[:-1], 1, -1) ; x.reshape(-1, x.shape[-1]) ; x.reshape(x.shape[-2], -1) ; x.reshape(x.shape[1], -1)
jnp.concatenate([x, x], 1) ; jnp.concatenate([x, x], -1) ; jnp.concatenate([x, x], -2) ; jnp.stack([x, x], 1)
nn.avg_pool(x, (2,), (2,), 'SAME') ; jnp.pad(x, 1) ; x @ x.mT ; jnp.einsum('a...b->b...a', x) ; jnp.einsum('ab...->...ba', x)
x if h != 2 else dense(x, k) ; x[None] if k != 3 else x ; nn.avg_pool(x, (2,), (2,)) if k != 2 else x ; x.mT if h != 3 else x
x * x[..., :1, :] ; x.sum(-1)[..., None] * x ; jnp.zeros((x.shape[-2], 1)) + x ; jnp.concatenate([x, dense(x, k)], -1)
x[..., jnp.arange(h), :] ; jnp.atleast_2d(x) ; jnp.repeat(x, 2, 2)
""")

#: The rules take the bounds in a slice of a shape to lie within the rank.
WITH_TWO_AXES = parse("""
x.swapaxes(x.ndim - 2, -1) ; x.reshape(x.shape[:2] + (h, k))
x.reshape(*x.shape[:-2], -1) ; dense(x, h).reshape(*x.shape[:-2], -1)
""")
