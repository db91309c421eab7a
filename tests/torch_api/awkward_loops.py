"""Training loops that plain DistributedDataParallel gets wrong or refuses.

Each takes a context and its batches, and returns the tensors to compare. Every loss is a mean over rows, so
the same function gives the expected values in one process, with all ranks' rows in each batch.
"""

import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

STEPS = 6
LOOPS = {}


class OneProcess:
    def prepare(self, module):
        return module


def batches_of(rank, size, ranks):
    """A rank's two rows of each step, or with ``size`` 1 all the rows. Column 0 is the row's place."""
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(STEPS, 2 * ranks, width, generator=generator) for width in (4, 1))
    x[..., 0] = torch.arange(2 * ranks) / 8
    return list(zip(x.chunk(size, 1)[rank], y.chunk(size, 1)[rank], strict=True))


def run(name, ctx, batches):
    torch.manual_seed(0)
    networks = nn.ModuleList(LOOPS[name](ctx, batches))
    for each in networks.parameters():
        each.requires_grad_(False)  # The context may go on to another loop.
    return [each.detach() for each in networks.parameters()]


def loop(function):
    LOOPS[function.__name__] = function
    return function


def mlp(width=5):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def sgd(*owners):
    """With momentum and decay, a gradient of zero and no gradient give different weights."""
    return torch.optim.SGD([each for owner in owners for each in owner.parameters()], 0.05, 0.9, 0, 0.1)


def fit(net, batches, predict=None, optimizer=None):
    """Clipping by the norm shows whether gradients were averaged by the time ``backward`` returned."""
    optimizer = optimizer or sgd(net)
    for step, (x, y) in enumerate(batches):
        functional.mse_loss(net(x) if predict is None else predict(x, step), y).backward()
        dense = [each for each in net.parameters() if each.grad is not None and not each.grad.is_sparse]
        nn.utils.clip_grad_norm_(dense, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return [net]


def on_first_row(layer, x):
    """Only rank 0 calls the layer."""
    rows = x[:, 0] == 0
    return torch.zeros(len(x), 1).index_put((rows,), layer(x[rows])) if rows.any() else 0


@loop
def several_buckets(ctx, batches):
    layers = [nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 1)]
    return fit(ctx.prepare(nn.Sequential(*layers)), batches)


@loop
def layers_that_some_ranks_or_steps_leave_out(ctx, batches):
    net = ctx.prepare(nn.ModuleList([mlp(), mlp(), mlp(), mlp()]))

    def predict(x, step):
        return net[0](x) + (on_first_row(net[1], x) if step % 2 else 0) + (net[2](x) if step in (2, 4) else 0)

    return fit(net, batches, predict)


@loop
def a_network_that_one_rank_calls(ctx, batches):
    first, second = ctx.prepare(mlp()), ctx.prepare(mlp())
    return fit(nn.ModuleList([first, second]), batches, lambda x, _: first(x) + on_first_row(second, x))


@loop
def a_rank_with_nothing_to_learn(ctx, batches):
    net = ctx.prepare(mlp())
    optimizer = sgd(net)
    for x, y in batches:
        rows = x[:, 0] == 0
        loss = (net(x[rows]) - y[rows]).square().sum() if rows.any() else torch.zeros((), requires_grad=True)
        (loss / len(x)).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [net]


@loop
def an_output_that_the_loss_ignores(ctx, batches):
    class Drops(torch.autograd.Function):
        @staticmethod
        def forward(context, kept, dropped):
            return kept.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient, None

    net = ctx.prepare(nn.ModuleList([mlp(), mlp()]))
    return fit(net, batches, lambda x, _: Drops.apply(net[0](x), net[1](x)))


@loop
def sparse_embeddings(ctx, batches):
    net = nn.ModuleList([mlp(), nn.Embedding(50, 1, sparse=True), nn.Embedding(50, 1)])
    net = ctx.prepare(net)

    def look_up(x, table):
        return functional.embedding((x[:, 1].abs() * 9).long(), table.weight, sparse=True)

    def predict(x, step):
        rare = on_first_row(lambda rows: look_up(rows, net[1]), x) if step % 2 else 0
        return net[0](x) + rare + look_up(x, net[2])

    fit(net, batches, predict, torch.optim.SGD(net.parameters(), 0.1))
    predict(batches[0][0], 1).mean().backward()
    assert net[1].weight.grad.is_sparse and net[2].weight.grad.is_sparse
    return [net]


@loop
def a_layer_that_is_unfrozen_later(ctx, batches):
    net = mlp()
    net[0].requires_grad_(False)
    ctx.prepare(net)

    def predict(x, step):
        net[0].requires_grad_(step >= 2)
        net[2].requires_grad_(step != 4)
        return net(x)

    return fit(net, batches, predict)


@loop
def a_lazy_layer(ctx, batches):
    net = ctx.prepare(nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.Linear(5, 1)))
    torch.manual_seed(int(batches[0][0][0, 0] * 8))  # As in a fit, ranks are seeded apart.
    net(batches[0][0])
    assert type(net[0]) is nn.Linear and "initialize_parameters" not in vars(net[0])
    drawn = net[0].weight.detach().clone()
    if not isinstance(ctx, OneProcess):
        least = drawn.clone()
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        assert torch.equal(least, drawn) and drawn.std() > 0
    nn.init.eye_(net[0].weight)
    nn.init.zeros_(net[0].bias)
    return fit(net, batches)


@loop
def tied_weights(ctx, batches):
    first, second = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), mlp(4)
    first[2].weight = second[0].weight = first[0].weight
    return fit(nn.Sequential(ctx.prepare(first), ctx.prepare(second)), batches)


@loop
def mixed_types(ctx, batches):
    kinds = (torch.float32, torch.float64, torch.complex64, torch.complex128)
    net = nn.ModuleList(nn.Linear(4, 1, dtype=kind) for kind in kinds)
    net.strided, net.empty = nn.Parameter(torch.rand(2, 4).t()), nn.Parameter(torch.zeros(0))
    ctx.prepare(net)

    def predict(x, _):
        outputs = sum(layer(x.to(kind)).abs().float() for layer, kind in zip(net, kinds, strict=True))
        return outputs + (x @ net.strided).mean(1, keepdim=True) + net.empty.sum()

    return fit(net, batches, predict)


@loop
def sixteen_bit_weights(ctx, batches):
    """The gradients are small whole numbers, so rounding has no say in them."""
    net = ctx.prepare(
        nn.ParameterList(torch.zeros(2, dtype=kind) for kind in (torch.bfloat16, torch.float16))
    )
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    for x, _ in batches[:3]:
        sum((each * (x[:, :1] * 48).to(each.dtype)).double().mean(0).sum() for each in net).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [net]


@loop
def a_change_of_type_on_the_way(ctx, batches):
    net = ctx.prepare(mlp())
    fit(net, batches[:3])
    return fit(net.double().float(), batches[3:])


@loop
def torchscript(ctx, batches):
    return fit(ctx.prepare(torch.jit.script(mlp())), batches)


@loop
def compiled(ctx, batches):
    return fit(ctx.prepare(torch.compile(mlp(), backend="eager")), batches)


@loop
def activation_checkpoints(ctx, batches):
    net = ctx.prepare(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)]))

    def predict(x, step):
        hidden = net[0](x)
        for layer in (net[1], net[0], net[1]):
            hidden = checkpoint(layer, hidden, use_reentrant=step in (0, 3, 4))
        return net[2](hidden)

    return fit(net, batches, predict)


@loop
def a_backward_inside_backward(ctx, batches):
    net = ctx.prepare(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)]))

    class Recomputes(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.x = x.detach().requires_grad_()
            return net[0](x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                net[0](context.x).backward(gradient)
            return context.x.grad

    return fit(net, batches, lambda x, _: net[1](Recomputes.apply(net[0](x))))


@loop
def several_forwards_and_other_methods(ctx, batches):
    net = ctx.prepare(mlp())

    def predict(x, _):
        for _ in range(int(x[0, 0] * 8)):  # Forwards that lead nowhere, of which ranks have unequal numbers.
            net(x)
            with torch.no_grad():
                net.eval()(x)
        return net.train()(x) + net.forward(-x) * net[0](x).mean(1, keepdim=True)

    return fit(net, batches, predict)


@loop
def several_backwards_and_a_loss_on_parameters(ctx, batches):
    net = ctx.prepare(mlp())
    optimizer = sgd(net)
    for x, y in batches:
        output = net(x)
        output.abs().mean().backward(retain_graph=True)
        net[0].weight.square().sum().backward()
        output.square().mean().backward(inputs=[net[2].bias], retain_graph=True)
        torch.autograd.backward([functional.mse_loss(output, y)], [torch.tensor(0.5)])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [net]


@loop
def gradients_that_are_kept_past_the_next_backward(ctx, batches):
    net = ctx.prepare(mlp())
    optimizer = sgd(net)
    for step, (x, y) in enumerate(batches):
        kept = None
        functional.mse_loss(net(x), y).backward()
        kept = [each.grad.detach() if step % 2 else each.grad for each in net.parameters()]
        optimizer.zero_grad()
        net(x).abs().mean().backward()
        for index, parameter in enumerate(net.parameters()):
            parameter.grad = torch.maximum(parameter.grad, kept[index])
        optimizer.step()
        optimizer.zero_grad()
    return [net]


@loop
def gradients_that_are_listed_once(ctx, batches):
    net, listed = ctx.prepare(mlp()), []
    optimizer = sgd(net)
    for x, y in batches:
        functional.mse_loss(net(x), y).backward()
        listed = listed or [each.grad.view(-1) for each in net.parameters()]
        for each in listed:
            each.clamp_(-0.1, 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [net]


@loop
def gradients_with_a_graph(ctx, batches):
    net = ctx.prepare(mlp())
    optimizer = sgd(net)
    for x, y in batches:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*create_graph=True")
            functional.mse_loss(net(x), y).backward(create_graph=True)
        assert net[0].weight.grad.grad_fn is not None
        optimizer.step()
        optimizer.zero_grad()
    return [net]


def gan(ctx, batches, freezes):
    generator, critic = ctx.prepare(nn.Linear(4, 4)), ctx.prepare(mlp())
    generator_optimizer, critic_optimizer = sgd(generator), sgd(critic)
    for x, _ in batches:
        fake = generator(x.flip(1))
        between = ((x + fake) / 2).detach().requires_grad_()
        [slope] = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        critic_optimizer.zero_grad()
        (critic(fake.detach()).mean() - critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
        critic_optimizer.step()
        critic.requires_grad_(not freezes)
        generator_optimizer.zero_grad()
        (-critic(fake).mean()).backward()
        generator_optimizer.step()
        critic.requires_grad_(True)
    return [generator, critic]


@loop
def a_gan_with_a_gradient_penalty(ctx, batches):
    return gan(ctx, batches, freezes=False)


@loop
def a_gan_that_freezes_its_critic(ctx, batches):
    return gan(ctx, batches, freezes=True)


@loop
def a_parameter_outside_the_network(ctx, batches):
    net, outside = ctx.prepare(mlp()), ctx.prepare(nn.ParameterList([torch.ones(1)]))
    return fit(nn.ModuleList([net, outside]), batches, lambda x, _: net(x) * outside[0])


@loop
def a_closure_with_a_line_search(ctx, batches):
    net = ctx.prepare(nn.Linear(4, 1).double())
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for x, y in batches[:3]:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = functional.mse_loss(net(x.double()), y.double()) + net.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
    return [net]


@loop
def gradients_that_the_loop_assigns(ctx, batches):
    first, second = ctx.prepare(mlp()), ctx.prepare(mlp())
    optimizers = sgd(first), sgd(second)
    for step, (x, y) in enumerate(batches):
        if step % 2:
            functional.mse_loss(first(x), y).backward()
            optimizers[0].step()
        gradients = torch.autograd.grad(functional.mse_loss(second(x), y), list(second.parameters()))
        for parameter, gradient in zip(second.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizers[1].step()
        for each in optimizers:
            each.zero_grad()
    return [first, second]


@loop
def accumulation_by_plain_backwards(ctx, batches):
    net = ctx.prepare(nn.ModuleList([mlp(), mlp()]))
    optimizer = sgd(net)
    for step, (x, y) in enumerate(batches):
        functional.mse_loss(net[0](x) + (on_first_row(net[1], x) if step == 2 else 0), y).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [net]


@loop
def a_scaler_that_overflows_on_one_rank(ctx, batches):
    net, scaler = ctx.prepare(mlp()), torch.amp.GradScaler("cpu", 4.0)
    optimizer = sgd(net)
    for step, (x, y) in enumerate(batches):
        overflow = torch.where((x[:, :1] == 0) & (step == 2), torch.inf, 1.0)
        scaler.scale(functional.mse_loss(net(x) * overflow, y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2
    return [net]


@loop
def hooks_on_parameters(ctx, batches):
    net = ctx.prepare(nn.ModuleList([mlp(), mlp()]))
    for each in net.parameters():
        each.register_hook(lambda gradient: gradient * 0.5)
    return fit(net, batches, lambda x, _: net[0](x) + on_first_row(net[1], x))


@loop
def a_rank_that_trains_something_by_itself(ctx, batches):
    net = ctx.prepare(mlp())

    def predict(x, _):
        if x[0, 0] == 0:
            probe = x.clone().requires_grad_()
            net(probe).sum().backward(inputs=[probe])
            probe.square().sum().backward()
            torch.optim.SGD([probe], 0.1).step()
        return net(x)

    return fit(net, batches, predict)


@loop
def a_default_device(ctx, batches):
    with torch.device("cpu"):  # It sends torch's functions through a mode.
        return gradients_that_the_loop_assigns(ctx, batches)
