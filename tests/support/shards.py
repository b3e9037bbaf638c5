"""Sets in shards, written by `tarfile` and pyarrow."""

import io
import tarfile


def write_tar(file, members, format=tarfile.USTAR_FORMAT):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix.endswith("gz") else "w", format=format) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 0.5 if format == tarfile.PAX_FORMAT else 0
            archive.addfile(member, io.BytesIO(data))
    return file


def members_of(records, first=0, folder=""):
    for key, (label, image) in enumerate(records, first):
        if label is not None:
            yield f"{folder}{key:06}.cls", str(label).encode()
        yield f"{folder}{key:06}.jpg", image


def write_parquet(file, records, label="label", metadata=None):
    import pyarrow.parquet  # optional, and scripts/gpu-check may run without it

    file.parent.mkdir(parents=True, exist_ok=True)
    columns = {
        "image": [{"bytes": image, "path": f"{key}.jpg"} for key, (_, image) in enumerate(records)],
        label: [label for label, _ in records],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), file, row_group_size=3)
    return file


def write_shards(folder, records, ending=".tar", each=5):
    for number, first in enumerate(range(0, len(records), each)):
        file, some = folder / f"faces-{number:04}{ending}", records[first : first + each]
        write_parquet(file, some) if ending == ".parquet" else write_tar(file, members_of(some, first))
    return folder
