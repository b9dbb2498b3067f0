"""Moves files, folders and pictures between the host and a sandbox, trusting nothing that comes out."""

from harness.sandbox.transfer.files import read_file, write_file
from harness.sandbox.transfer.folders import download, fetch_archive, fetch_members, send_archive, upload
from harness.sandbox.transfer.listing import FileStat, list_files
from harness.sandbox.transfer.operations import BadContentError, OperationRunner, TooLargeError
from harness.sandbox.transfer.paths import FileInfo, list_folder, make_folder, remove, rename, stat
from harness.sandbox.transfer.pictures import Picture, view_image

__all__ = [
    "BadContentError",
    "FileInfo",
    "FileStat",
    "OperationRunner",
    "Picture",
    "TooLargeError",
    "download",
    "fetch_archive",
    "fetch_members",
    "list_files",
    "list_folder",
    "make_folder",
    "read_file",
    "remove",
    "rename",
    "send_archive",
    "stat",
    "upload",
    "view_image",
    "write_file",
]
