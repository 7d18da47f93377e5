"""Thousands of layers are read in bulk, and the one that holds something is still found."""

import pytest

from tests.measure.walking import MIB, census_of

torch = pytest.importorskip("torch")
LAYERS = 600


def mebibyte():
    return torch.ones(2**18)


def trained(make_layer=lambda: torch.nn.Linear(2, 2)):
    model = torch.nn.Sequential(*(make_layer() for _ in range(LAYERS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
    return model, optimizer


def large_holders(model, optimizer):
    census = census_of(model=model, optimizers=[optimizer])
    return {"".join(route) for route, holding in census.holdings.items() if holding.size >= MIB}


def test_each_storage_is_credited_once_to_its_first_role():
    model, optimizer = trained()
    model[-1].weight = model[0].weight
    model[-1].register_buffer("alias", model[1].weight.detach())
    model[-1].register_buffer("own", torch.ones(5))

    parts = census_of(model=model, optimizers=[optimizer]).breakdown["cpu"]

    assert parts.parameters == parts.gradients == 24 * LAYERS - 16
    assert (parts.buffers, parts.optimizer_state) == (20, 24 * LAYERS)


@pytest.mark.parametrize(
    "make_layer", [lambda: torch.nn.Linear(2, 2), lambda: torch.nn.LayerNorm(2)], ids=["", "tuple"]
)
def test_layers_with_only_parameters_and_settings_get_no_route(make_layer):
    model, optimizer = trained(make_layer)
    small = census_of(model=model[:1]).objects

    assert census_of(model=model, optimizers=[optimizer]).objects < small + 50


@pytest.mark.parametrize(
    ("store", "holder"),
    [
        (lambda layer: setattr(layer, "seen", [mebibyte()]), ".seen"),
        (lambda layer: setattr(layer, "seen", {"x": mebibyte()}), ".seen"),
        (lambda layer: setattr(layer, "seen", "x" * MIB), ".seen"),
        (lambda layer: setattr(layer, "seen", [0.0] * MIB), ".seen"),
        (lambda layer: layer.register_buffer("seen", mebibyte()), ".seen"),
        (lambda layer: layer.register_forward_hook(mebibyte().add), "._forward_hooks"),
        (lambda layer: setattr(layer.weight, "seen", mebibyte()), ".weight.seen"),
    ],
    ids=["list", "dict", "text", "numbers", "buffer", "hook", "on a parameter"],
)
def test_what_one_stock_layer_holds_is_found(store, holder):
    model, optimizer = trained()
    store(model[517])

    assert f"model[517]{holder}" in large_holders(model, optimizer)


def test_what_the_class_of_the_users_layers_holds_is_found():
    def make_class():
        return type("Remembers", (torch.nn.Linear,), {"seen": [mebibyte()], "name": lambda _: ""})

    layer = make_class()
    model, optimizer = trained(lambda: layer(2, 2))

    assert "model[0].seen" in large_holders(model, optimizer)


def test_a_list_in_one_parameters_optimizer_state_is_found():
    model, optimizer = trained()
    optimizer.state[model[0].weight]["history"] = [mebibyte()]

    assert "optimizer.state[*]['history']" in large_holders(model, optimizer)


@pytest.mark.parametrize("class_weights", [None, torch.ones(2)])
def test_a_losss_buffer_named_weight_does_not_hide_a_stale_state_dict(class_weights):
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2, bias=False), torch.nn.CrossEntropyLoss(class_weights)
    )
    model.register_buffer("mean", torch.ones(5))
    state = model.state_dict()
    model.mean = model.mean + 1

    assert census_of(state, model=model).holdings["held",].stale == 20


def keras_stack():
    keras = pytest.importorskip("keras")
    return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(40))])


def test_keras_layers_with_only_weights_and_settings_are_not_entered():
    model = keras_stack()
    census = census_of(model=model)
    assert census.breakdown["cpu"].parameters == 40 * 6 * 4
    assert census.objects < census_of(model=model.layers[0]).objects + 40


@pytest.mark.parametrize("index", [0, 17])
@pytest.mark.parametrize("value", [lambda: [bytes(MIB)], lambda: {"x": bytes(MIB)}, mebibyte])
def test_what_one_stock_keras_layer_holds_is_found(index, value):
    model = keras_stack()
    model.layers[index].seen = value()
    large = {"".join(r) for r, held in census_of(model=model).holdings.items() if held.size >= MIB}
    assert f"model.get_layer({model.layers[index].name!r}).seen" in large
