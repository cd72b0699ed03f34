import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import skysift
from skysift.cli.main import main
from skysift_core.errors import (
    InferenceTokenRejectedError,
    InsecureTransportError,
    MalformedFileError,
    SelectionServiceUnreachableError,
    UnauthenticatedError,
)
from skysift_core.rpc.channel import open_channel
from skysift_core.rpc.security import ClientSecurity, ServerSecurity
from tests.support import publish_random_model, write_raster

TOKENS_BY_FILE = {
    "selection.token": "selection-0123456789",
    "inference.token": "inference-0123456789",
}
TRUSTED_KEY_PAIR = {"tls_cert": "trusted.pem", "tls_key": "trusted.key"}
UNTRUSTED_KEY_PAIR = {"tls_cert": "untrusted.pem", "tls_key": "untrusted.key"}


@pytest.fixture(autouse=True)
def credential_files(tmp_path, monkeypatch):
    """Two self-signed loopback certificates and two token files, in the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("trusted", "untrusted"):
        command = (
            f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), check=True, capture_output=True)
    for file_name, token in TOKENS_BY_FILE.items():
        (tmp_path / file_name).write_text(f"{token}\r\n")


def test_both_services_enforce_mutual_tls_and_tokens(start_skysift, tmp_path):
    publish_random_model(tmp_path / "skysift-workspace/models")
    server_flags = (
        "--tls-cert trusted.pem --tls-key trusted.key --tls-client-ca trusted.pem --log-level debug"
    )
    inference = start_skysift(f"serve inference {server_flags} --token-file inference.token")
    selection = start_skysift(
        f"serve selection {server_flags} --token-file selection.token --imagery-root . "
        f"--inference {inference.address} --tls-ca trusted.pem "
        "--inference-token-file inference.token"
    )
    credentials = TRUSTED_KEY_PAIR | {"tls_ca": "trusted.pem", "token_file": "selection.token"}
    with skysift.Client(server=selection.address, **credentials) as client:
        client.add(write_raster(tmp_path / "a.tif"), tile_size=64)
        batch = client.select(2, tmp_path / "batch", format="cvat")

    for error_class, overrides in [
        (UnauthenticatedError, {"token_file": None}),
        (UnauthenticatedError, {"token_file": "inference.token"}),
        (SelectionServiceUnreachableError, {"tls_cert": None, "tls_key": None}),
        (SelectionServiceUnreachableError, UNTRUSTED_KEY_PAIR),
        (SelectionServiceUnreachableError, {"tls_ca": "untrusted.pem"}),
        (SelectionServiceUnreachableError, {"tls_ca": None}),
    ]:
        with (
            skysift.Client(server=selection.address, **credentials | overrides) as client,
            pytest.raises(error_class),
        ):
            client.status()

    # The batch id is the request id in both services, and neither service logs a token.
    inference_log, selection_log = inference.lines(), selection.lines()
    inference_calls = {(entry.get("request_id"), entry.get("method")) for entry in inference_log}
    assert (batch["id"], "ModelInfer") in inference_calls
    assert batch["id"] in {entry.get("request_id") for entry in selection_log}
    assert not any(token in str(inference_log + selection_log) for token in TOKENS_BY_FILE.values())


def test_only_health_checks_are_exempt_from_the_token(start_skysift, tmp_path, monkeypatch):
    inference = start_skysift("serve inference --token-file inference.token")
    selection = start_skysift(
        f"serve selection --token-file selection.token --inference {inference.address} "
        "--imagery-root ."
    )
    with open_channel(selection.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        with pytest.raises(grpc.RpcError) as raised:
            ProtoReflectionDescriptorDatabase(channel).get_services()
        assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert main(["status", "--server", selection.address]) == 2

    monkeypatch.setenv("SKYSIFT_TOKEN_FILE", "selection.token")
    with skysift.Client(server=selection.address) as client:
        client.add(write_raster(tmp_path / "a.tif"))
        with pytest.raises(InferenceTokenRejectedError):
            client.select(1)


def test_non_loopback_address_requires_tls_and_authentication():
    for sufficient_options in (
        TRUSTED_KEY_PAIR | {"token_file": "selection.token"},
        TRUSTED_KEY_PAIR | {"tls_client_ca": "trusted.pem"},
        {"insecure": True},
    ):
        ServerSecurity(**sufficient_options).require_secure_address("0.0.0.0:1")
    ServerSecurity().require_secure_address("[::1]:1")
    for insufficient_options in ({}, TRUSTED_KEY_PAIR, {"token_file": "selection.token"}):
        with pytest.raises(InsecureTransportError):
            ServerSecurity(**insufficient_options).require_secure_address("0.0.0.0:1")
    with pytest.raises(InsecureTransportError):
        ClientSecurity(token_file="selection.token").build_channel_credentials("example.invalid:1")


def test_invalid_credential_files_are_rejected():
    with pytest.raises(MalformedFileError, match=r"untrusted\.key"):
        ServerSecurity(tls_cert="trusted.pem", tls_key="untrusted.key")
    with pytest.raises(MalformedFileError, match=r"trusted\.pem"):
        ServerSecurity(token_file="trusted.pem")


@pytest.mark.parametrize("security_class", [ClientSecurity, ServerSecurity])
def test_keywords_override_the_environment_and_are_checked(security_class, monkeypatch):
    monkeypatch.setenv("SKYSIFT_TOKEN_FILE", "selection.token")
    from_variable = security_class.from_environment(token_file=None)
    from_keyword = security_class.from_environment(token_file="inference.token")
    assert from_variable.token == TOKENS_BY_FILE["selection.token"]
    assert from_keyword.token == TOKENS_BY_FILE["inference.token"]
    assert from_keyword.token not in repr(from_keyword)
    with pytest.raises(TypeError, match="tokenfile"):
        security_class.from_environment(tokenfile=None)
