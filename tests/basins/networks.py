"""Small networks, and permutations of them written out from their architecture alone."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from basinscope import models


def randomised(model, seed=0):
    """The model in eval mode, with no two units alike in any gain, bias or statistic."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * (1.5 / tensor[0].numel()) ** 0.5)
        else:
            tensor.copy_(0.1 * noise + name.endswith(("weight", "var")))
    return model.eval()


def mlp(width=24, inputs=64, bias=True):
    sizes = [inputs, width, width, width]
    layers = []
    for before, after in pairwise(sizes):
        layers += [nn.Linear(before, after, bias=bias), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10, bias=bias))


def transformer(family, **settings):
    import transformers

    common = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    sizes = {
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": 16,
    }
    if family != "gpt2":
        sizes["intermediate_size"] = 20
    config = transformers.AutoConfig.for_model(family, **common, **sizes, **settings)
    kind = "MaskedLM" if family == "bert" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config)


class Net(nn.Module):
    """Named layers and a function that uses them."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


class Shuffler:
    """A copy of a state dict, to reorder tensor by tensor."""

    def __init__(self, model, seed=0):
        self.model = model
        self.state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        self.generator = torch.Generator().manual_seed(seed)

    def order(self, size):
        return torch.randperm(size, generator=self.generator)

    def nested(self, outer, inner):
        """Blocks in the order `outer`, each with an order of its own inside."""
        return torch.cat([block * inner + self.order(inner) for block in outer])

    def move(self, name, dim, order):
        self.state[name] = self.state[name].index_select(dim, order)

    def outputs(self, module, order):
        for name, tensor in list(self.state.items()):
            if name.rpartition(".")[0] == module and tensor.ndim:
                self.move(name, 0, order)

    def inputs(self, module, order):
        self.move(f"{module}.weight", 1, order)


def shuffle_chain(model, seed=0):
    """For networks in which each layer feeds the next."""
    shuffler = Shuffler(model, seed)
    modules = [(name, m) for name, m in model.named_modules() if hasattr(m, "weight")]
    order = None
    for name, module in modules:
        if isinstance(module, nn.Linear | nn.Conv2d):
            if order is not None:
                pixels = module.weight.shape[1] // len(order)
                shuffler.inputs(name, (order[:, None] * pixels + torch.arange(pixels)).flatten())
            size = len(module.weight)
            order = torch.arange(size) if module is modules[-1][1] else shuffler.order(size)
        shuffler.outputs(name, order)
    return shuffler.state


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.norm1, self.norm2 = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        self.project = None
        if stride > 1:
            projection = nn.Conv2d(before, after, 1, stride, bias=False)
            self.project = nn.Sequential(projection, nn.BatchNorm2d(after))

    def forward(self, x):
        out = self.norm2(self.conv2(functional.relu(self.norm1(self.conv1(x)), inplace=True)))
        out += x if self.project is None else self.project(x)
        return out.relu_()


def resnet():
    widths = [(6, 6), (6, 6), (6, 12), (12, 12)]
    return Net(
        lambda net, x: net.head(net.blocks(net.norm(net.stem(x)).relu()).mean((2, 3))),
        stem=nn.Conv2d(1, 6, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(6),
        blocks=nn.Sequential(*(Block(*pair) for pair in widths)),
        head=nn.Linear(12, 10),
    )


def shuffle_resnet(model, seed=0):
    shuffler = Shuffler(model, seed)
    stream = shuffler.order(6)
    shuffler.outputs("stem", stream)
    shuffler.outputs("norm", stream)
    for number, block in enumerate(model.blocks):
        name, width = f"blocks.{number}", block.conv1.out_channels
        shuffler.inputs(f"{name}.conv1", stream)
        if block.project is not None:
            shuffler.inputs(f"{name}.project.0", stream)
            stream = shuffler.order(width)
            shuffler.outputs(f"{name}.project.0", stream)
            shuffler.outputs(f"{name}.project.1", stream)
        inner = shuffler.order(width)
        for part, order in (("1", inner), ("2", stream)):
            shuffler.outputs(f"{name}.conv{part}", order)
            shuffler.outputs(f"{name}.norm{part}", order)
        shuffler.inputs(f"{name}.conv2", inner)
    shuffler.inputs("head", stream)
    return shuffler.state


def vgg():
    return models.vgg(width=1 / 16, channels=1)


def shuffle_gpt2(model, seed=0):
    """The stream, the heads, the features within each head, and the feed-forward units."""
    shuffler = Shuffler(model, seed)
    width, heads = model.config.n_embd, model.config.n_head
    stream = shuffler.order(width)
    for name in ("transformer.wte", "transformer.wpe", "lm_head"):
        shuffler.inputs(name, stream)
    shuffler.outputs("transformer.ln_f", stream)

    def dense(name, reads, writes):  # these weights are stored inputs first
        shuffler.move(f"{name}.weight", 0, reads)
        shuffler.move(f"{name}.weight", 1, writes)
        shuffler.move(f"{name}.bias", 0, writes)

    for number in range(model.config.n_layer):
        name, outer = f"transformer.h.{number}", shuffler.order(heads)
        keys, values = (shuffler.nested(outer, width // heads) for _ in range(2))
        hidden = shuffler.order(4 * width)
        dense(f"{name}.attn.c_attn", stream, torch.cat([keys, keys + width, values + 2 * width]))
        dense(f"{name}.attn.c_proj", values, stream)
        dense(f"{name}.mlp.c_fc", stream, hidden)
        dense(f"{name}.mlp.c_proj", hidden, stream)
        shuffler.outputs(f"{name}.ln_1", stream)
        shuffler.outputs(f"{name}.ln_2", stream)
    return shuffler.state


def shuffle_llama(model, seed=0):
    """As for GPT-2, but query heads move with their key, and rotated features stay."""
    shuffler, config = Shuffler(model, seed), model.config
    size, share = config.head_dim, config.num_attention_heads // config.num_key_value_heads
    stream = shuffler.order(config.hidden_size)
    for name in ("model.embed_tokens", "lm_head"):
        shuffler.inputs(name, stream)
    shuffler.outputs("model.norm", stream)
    for number in range(config.num_hidden_layers):
        name, keys = f"model.layers.{number}", shuffler.order(config.num_key_value_heads)
        queries, values = shuffler.nested(keys, share), shuffler.nested(keys, size)
        within = (values % size).view(-1, size).repeat_interleave(share, 0)
        hidden = shuffler.order(config.intermediate_size)
        for layer, reads, writes in (
            ("self_attn.q", stream, (queries[:, None] * size + torch.arange(size)).flatten()),
            ("self_attn.k", stream, (keys[:, None] * size + torch.arange(size)).flatten()),
            ("self_attn.v", stream, values),
            ("self_attn.o", (queries[:, None] * size + within).flatten(), stream),
            ("mlp.gate", stream, hidden),
            ("mlp.up", stream, hidden),
            ("mlp.down", hidden, stream),
        ):
            shuffler.inputs(f"{name}.{layer}_proj", reads)
            shuffler.outputs(f"{name}.{layer}_proj", writes)
        shuffler.outputs(f"{name}.input_layernorm", stream)
        shuffler.outputs(f"{name}.post_attention_layernorm", stream)
    return shuffler.state


def mobile():
    """Group norm, a grouped and a depthwise convolution, a concatenation and a flatten."""

    def forward(net, x):
        x = net.norm(net.stem(x)).relu()
        wide = net.depthwise(net.expand(net.grouped(x).relu()).relu())
        both = torch.cat([x, wide], 1)
        return net.head(functional.max_pool2d(both, 4).flatten(1))

    return Net(
        forward,
        stem=nn.Conv2d(1, 12, 3, padding=1),
        norm=nn.GroupNorm(3, 12),
        grouped=nn.Conv2d(12, 15, 3, padding=1, groups=3),
        expand=nn.Conv2d(15, 7, 1),
        depthwise=nn.Conv2d(7, 7, 3, padding=1, groups=7),
        head=nn.Linear(19 * 4, 10),
    )


def shuffle_mobile(model, seed=0):
    shuffler = Shuffler(model, seed)
    groups, wide = shuffler.order(3), shuffler.order(7)
    first, second = shuffler.nested(groups, 4), shuffler.nested(groups, 5)
    for name, order in (("stem", first), ("norm", first), ("grouped", second)):
        shuffler.outputs(name, order)
    kernels = zip(shuffler.state["grouped.weight"].split(5), first.split(4), strict=True)
    shuffler.state["grouped.weight"] = torch.cat([part[:, order % 4] for part, order in kernels])
    shuffler.inputs("expand", second)
    shuffler.outputs("expand", wide)
    shuffler.outputs("depthwise", wide)
    both = torch.cat([first, wide + 12])
    shuffler.inputs("head", (both[:, None] * 4 + torch.arange(4)).flatten())
    return shuffler.state
