"""The tab that shows a version's repo id, and the lines that load it without Tensorloft."""

import shlex
from typing import Final

from aiohttp import web

from tensorloft._values.weights.models import ADAPTER_CONFIG, CONFIGS
from tensorloft_server.trees.repo_ids import repo_id
from tensorloft_server.trees.repos import RevisionNotFound, Snapshot
from tensorloft_server.web import hub
from tensorloft_server.web.console.page_requests import PageRequest, view
from tensorloft_server.web.console.trees import version_page

routes: Final = web.RouteTableDef()


@routes.get("/w/{workspace}/hub")
@view
def _hub(page: PageRequest) -> web.Response:
    version = page.domains.trees.resolve(page.caller, page.query("ref"))
    try:
        snapshot = page.domains.repos.snapshot_of(version)
    except RevisionNotFound as error:
        return version_page(page, "hub", version, snapshot=None, problem=str(error))
    runtime, repo = page.domains.runtime, repo_id(version.name)
    # Without a public URL, only the browser knows a name by which others reach this server.
    base = runtime.settings.public_url or str(page.request.url.origin())
    endpoint = shlex.quote(f"{base}{hub.ROUTE}/{version.workspace_id}")
    return version_page(
        page,
        "hub",
        version,
        snapshot=snapshot,
        problem="This version has no tensors and no files, apart from training state.",
        repo=repo,
        revisions=[version.number, *version.aliases],
        lines=_lines(snapshot, repo, endpoint),
    )


def _lines(snapshot: Snapshot, repo: str, endpoint: str) -> dict[str, str]:
    version, files = snapshot.version, snapshot.files
    lines = {
        "Set the endpoint": f"export HF_ENDPOINT={endpoint} HF_TOKEN=TOKEN",
        "Download the files": f"hf download {repo} --revision {version.number}",
    }
    arguments = f'"{repo}", revision="{version.number}"'
    if "model_index.json" in files:
        lines["Load it"] = f"diffusers.DiffusionPipeline.from_pretrained({arguments})"
    elif ADAPTER_CONFIG in files:
        lines["Load it"] = f"peft.PeftModel.from_pretrained(base_model, {arguments})"
    elif any(each in files for each in CONFIGS):
        lines["Load it, using the model class for its task"] = (
            f"transformers.AutoModelForCausalLM.from_pretrained({arguments})"
        )
    if any(path.endswith(".gguf") for path in files):
        label = "Run the newest version, or the alias main (change the token's tl_ prefix to hf_)"
        lines[label] = f"MODEL_ENDPOINT={endpoint} llama-server -hf {repo}"
    elif not any(each in files for each in (*CONFIGS, "model_index.json")):
        command = f"tensorloft publish {shlex.quote(version.ref)} NAME --path PATH --files BASE"
        lines["Add a config and a tokenizer, so that from_pretrained can load it"] = command
    return lines
