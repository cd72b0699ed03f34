import torch

from skysift_core.networks.backbone import Backbone


def test_cached_weights_load_without_a_network_request(monkeypatch):
    downloaded, cached = (Backbone("resnet18", 3, 1) for _ in range(2))
    downloaded.load_pretrained()
    requests = []

    def record_request(_, request, **options):
        requests.append(request)
        raise OSError("the network is disabled in this test")

    monkeypatch.setattr("httpx2.Client.send", record_request)
    cached.load_pretrained()
    assert requests == []
    assert torch.equal(cached.conv1.weight, downloaded.conv1.weight)
