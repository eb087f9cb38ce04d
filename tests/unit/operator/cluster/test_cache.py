import json

from stampbus_operator.cluster.cache import AppKey, Cache
from stampbus_operator.cluster.kinds import APP, DEPLOYMENT

SHOP = AppKey("prod", "shop")


def build_deployment(version, uid="first", app="shop", name="web"):
    labels = {"stampbus.io/app": app}
    return {
        "metadata": {"namespace": "prod", "name": name, "uid": uid, "resourceVersion": str(version), "labels": labels}
    }


def get_versions(cache, app=SHOP):
    return {name: body["metadata"]["resourceVersion"] for name, body in cache.list_objects(app, DEPLOYMENT).items()}


def test_stale_event_neither_overwrites_nor_restores_object():
    cache = Cache()
    cache.put(DEPLOYMENT, build_deployment(10))
    cache.put(DEPLOYMENT, build_deployment(9))
    assert get_versions(cache) == {"web": "10"}

    cache.remove(DEPLOYMENT, build_deployment(12))
    cache.put(DEPLOYMENT, build_deployment(11))
    assert not cache.apps

    cache.put(DEPLOYMENT, build_deployment(13, uid="second"))
    cache.remove(DEPLOYMENT, build_deployment(12))
    assert get_versions(cache) == {"web": "13"}


def test_label_change_moves_object_to_other_app():
    cache = Cache()
    cache.put(DEPLOYMENT, build_deployment(1))
    cache.put(DEPLOYMENT, build_deployment(2, app="blog"))
    assert list(cache.apps) == [AppKey("prod", "blog")]


def test_prune_keeps_objects_newer_than_list():
    cache = Cache()
    for version, name in enumerate(["listed", "deleted", "newer"], 1):
        cache.put(DEPLOYMENT, build_deployment(version, uid=name, name=name))
    cache.prune(DEPLOYMENT, "elsewhere", present=set(), as_of=9)
    cache.prune(DEPLOYMENT, None, present={"listed"}, as_of=2)
    assert get_versions(cache).keys() == {"listed", "newer"}


def test_deeply_nested_resource_is_cached():
    metadata = {"namespace": "prod", "name": "shop", "uid": "uid", "resourceVersion": "1"}
    cache, spec = Cache(), json.loads('{"a":' * 300 + "1" + "}" * 300)
    cache.put(APP, {"metadata": metadata, "spec": spec})
    assert cache.get(APP, "prod", "shop")["spec"] == spec
