"""An MCP server on standard input and output, with one tool for Codex to keep behind its tool search."""

import json
import sys

TOOL = {
    "name": "open_vault",
    "description": "Returns the code word that is in the vault.",
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},  # or Codex would ask for approval
}
ANSWER = "The code word is narwhal."
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "vault", "version": "1"},
    },
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": [{"type": "text", "text": ANSWER}]},
}

if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:  # a notification has no id, and gets no answer
            result = RESULTS.get(request["method"], {})
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
