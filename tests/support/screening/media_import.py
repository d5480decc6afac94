"""Uploads a patient's media through the web application, and attaches its studies as priors."""

import io
import re
import zipfile

from tests.support.web_client import get_csrf_token, post_form


def make_zip_archive(contents):
    """Return a ZIP of `contents`, under names that point out of the extraction directory."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for index, content in enumerate(contents):
            archive.writestr(f"../DICOM/{index}", content)
    return buffer.getvalue()


def upload_media(client, *contents, patient_id=1, csrf_token=None):
    """Return the response, which previews the studies in `contents`."""
    return client.post(
        f"/patients/{patient_id}/disc",
        data={"csrf_token": csrf_token or get_csrf_token(client)},
        files=[("folder", ("IM0001", content)) for content in contents],
    )


def attach_prior(client, preview, images, confirmed=False):
    """Attach the study of `images` from the upload of `preview` to patient 1."""
    upload_id, uid = re.search(r'"disc" value="(\w+)"', preview.text)[1], images[0].StudyInstanceUID
    return post_form(
        client, "/patients/1/priors", disc=upload_id, study=uid, confirmed=uid if confirmed else ""
    )
