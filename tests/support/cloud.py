"""Node providers for Ray's real autoscaler, in the place of a cloud. A test gives this file to its head."""

import contextlib
import time
from pathlib import Path

import ray._private.utils
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

# A node's agent then leaves out the job server's modules, which take seconds.
ray._private.utils.get_dashboard_dependency_error = ImportError


class Cloud(FakeMultiNodeProvider):
    """Its nodes are processes on this machine. A type with a `refusal` fails as Ray's AWS provider does.

    A node of a type that is `held` comes up only once the test has left a ticket for it.
    """

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if refusal := node_config.get("refusal"):
            raise NodeLaunchException(refusal["Code"], refusal["Message"], None)
        resources = {name: amount for name, amount in resources.items() if name != "memory"}  # it measures its own
        for _ in range(count):
            if node_config.get("held"):
                _take_a_ticket()
            super().create_node_with_resources_and_labels(node_config, tags, 1, resources, labels)


def _take_a_ticket():
    while True:
        for ticket in Path.home().glob("ticket-*"):
            with contextlib.suppress(FileNotFoundError):  # another launch has taken it
                return ticket.unlink()
        time.sleep(0.1)


class BareCloud(FakeMultiNodeProvider):
    """Its nodes have no Ray, so the autoscaler sets them up through `ssh`, for which the test has a stand-in."""

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        with self.lock:
            for _ in range(count):
                self._nodes[self._next_hex_node_id()] = {"tags": dict(tags)}

    def set_node_tags(self, node_id, tags):
        self._nodes[node_id]["tags"].update(tags)

    def _get_ip(self, node_id):
        return "127.0.0.1"

    def _terminate_node(self, node):
        pass
