"""The Responses and Messages routes through their SDKs, on SmolLM2."""

from tests import protocols


def test_openais_sdk(server):
    protocols.check_response_text(server.client)
    protocols.check_parsed_response(server.client)
    protocols.check_response_round_trip(server.client)


def test_anthropics_sdk(server):
    protocols.check_message_text(server.client, server.anthropic_client)
    protocols.check_parsed_message(server.anthropic_client)
    protocols.check_message_round_trip(server.client, server.anthropic_client)
