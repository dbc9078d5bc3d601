"""Server reflection, with the JSON names that Python's stubs leave out.

Without them grpcurl prints token_ids, where the protobuf JSON mapping says tokenIds.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2


def enable_reflection(server: grpc.aio.Server, protos: Sequence[FileDescriptor]) -> None:
    """Serve reflection for these proto files, for health checking and for reflection itself."""
    served: list[Any] = [*protos, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]
    pool, added = DescriptorPool(), set()

    def add(file: FileDescriptor) -> None:
        if file.name not in added:
            added.add(file.name)
            for dependency in file.dependencies:
                add(dependency)
            described = FileDescriptorProto.FromString(file.serialized_pb)
            for message in described.message_type:
                _add_json_names(message, file.message_types_by_name[message.name])
            pool.Add(described)

    for file in served:
        add(file)
    reflection.enable_server_reflection(service_names(served), server, pool)


def service_names(protos: Iterable[FileDescriptor]) -> list[str]:
    """The full names of the services in these proto files."""
    return [entry.full_name for proto in protos for entry in proto.services_by_name.values()]


def _add_json_names(message: DescriptorProto, known: Descriptor) -> None:
    for field in message.field:
        field.json_name = known.fields_by_name[field.name].json_name
    for inner in message.nested_type:
        _add_json_names(inner, known.nested_types_by_name[inner.name])
