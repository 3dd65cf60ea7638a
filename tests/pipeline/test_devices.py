"""`pipeline.devices` inside a compiled model. The device `meta` holds no values that could be read back."""

import pytest
import torch

from pipeline import devices


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Dynamo")
def test_uploads_and_the_hosts_copies_stay_out_of_compiled_graphs():
    def forward(labels):
        places = devices.alike(torch.flatten, devices.send([[3], [4]], labels.device))
        return devices.on_host(labels) + devices.on_host(places)

    def backend(graph, _):
        traced.extend(str(node.meta.get("stack_trace")) for node in graph.graph.nodes)
        return graph

    traced, labels = [], devices.send([1, 2], torch.device("meta"))
    compiled = torch.compile(forward, backend=backend)
    assert compiled(labels).tolist() == compiled(labels).tolist() == [4, 6]
    assert traced and not any("non_blocking" in place for place in traced)
