import pytest

from stampbus_operator.planning.strategic_merge import merge_patch

TMP = {"name": "tmp", "mountPath": "/tmp"}
SCRATCH = {"name": "tmp", "mountPath": "/scratch"}
TCP, UDP = {"containerPort": 53}, {"containerPort": 53, "protocol": "UDP"}
VOLUME = {"name": "tmp", "emptyDir": {"medium": "Memory"}}


@pytest.mark.parametrize(
    ("field", "base", "patch", "expected"),
    [
        ("volumeMounts", [TMP], [SCRATCH], [TMP, SCRATCH]),
        ("volumeMounts", [TMP], [TMP | {"name": "data"}], [TMP | {"name": "data"}]),
        ("volumeMounts", [TMP], [{"name": "tmp", "readOnly": True}], [TMP | {"readOnly": True}]),
        ("volumeMounts", [TMP, SCRATCH], [{"mountPath": "/tmp", "$patch": "delete"}], [SCRATCH]),
        ("volumeMounts", [TMP], [SCRATCH, {"$patch": "replace"}], [SCRATCH]),
        ("volumeMounts", [TMP], [], [TMP]),
        ("ports", [TCP], [UDP, TCP | {"protocol": "TCP"}], [TCP | {"protocol": "TCP"}, UDP]),
        ("hostAliases", [{"ip": "a"}], [{"ip": "b"}], [{"ip": "a"}, {"ip": "b"}]),
        ("volumes", [VOLUME], [{"name": "tmp", "ephemeral": {}}], [{"name": "tmp", "ephemeral": {}}]),
        (
            "volumes",
            [VOLUME],
            [{"name": "tmp", "emptyDir": {"sizeLimit": "1Gi"}}],
            [{"name": "tmp", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}],
        ),
        ("env", [{"name": "A", "value": "1"}], [{"name": "A", "valueFrom": {}}], [{"name": "A", "valueFrom": {}}]),
        ("httpHeaders", [], [{"name": "A"}, {"name": "A"}], [{"name": "A"}, {"name": "A"}]),
        ("tolerations", [{"key": "a"}], [{"key": "b"}], [{"key": "b"}]),
        ("livenessProbe", {"httpGet": {}}, {"httpGet": None, "exec": {}}, {"exec": {}}),
        ("livenessProbe", {"httpGet": {}}, {"$patch": "replace", "exec": {}}, {"exec": {}}),
        ("containers", [{"name": "a"}], ["invalid"], ["invalid"]),
    ],
)
def test_field_merges_by_its_key(field, base, patch, expected):
    assert merge_patch({field: base}, {field: patch}) == {field: expected}
