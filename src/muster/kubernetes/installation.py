"""The names of the objects that make up one installation. The Helm chart uses the same ones."""

import re
from dataclasses import dataclass

from muster.errors import InvalidInput
from muster.formats.kubernetes.options import DNS_LABEL
from muster.formats.values import quote

LABELS = {"app.kubernetes.io/name": "muster"}
SELECTOR = ",".join(f"{key}={value}" for key, value in LABELS.items())
LEADER_LABEL = "muster/leader"
LEASES = "/apis/coordination.k8s.io/v1"
CONFIGURATIONS = {
    step: f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations"
    for step, kind in (("hold", "mutating"), ("check", "validating"))
}


@dataclass(frozen=True)
class Installation:
    namespace: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Installation":
        if not (match := re.fullmatch(f"({DNS_LABEL})/({DNS_LABEL})", text)):
            raise InvalidInput(
                f"--lease: {quote(text)} is not NAMESPACE/NAME, as muster/muster is."
            )
        return cls(*match.groups())

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def leases(self) -> str:
        return f"{LEASES}/namespaces/{self.namespace}/leases"

    @property
    def pods(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods"

    @property
    def webhook(self) -> str:
        """The name of the webhook's Service and of its Secret."""
        return f"{self.name}-webhook"

    @property
    def webhook_host(self) -> str:
        return f"{self.webhook}.{self.namespace}.svc"

    @property
    def webhook_secret(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/secrets/{self.webhook}"
