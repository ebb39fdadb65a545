"""The system's Firefox, with the few methods of a Playwright page that the report's tests use.

It speaks WebDriver BiDi itself, since Playwright sends commands that Firefox ESR does not know."""

import json
import re
import subprocess
from contextlib import closing, contextmanager

import websocket


class Tab:
    def __init__(self, socket):
        self.socket = socket
        self.send("session.new", capabilities={})
        self.context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self.socket.recv())
        assert reply["type"] == "success", reply
        return reply["result"]

    def do(self, command, **params):
        return self.send(f"browsingContext.{command}", context=self.context, **params)

    def act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self.send("input.performActions", context=self.context, actions=[source])

    def goto(self, url):
        self.do("navigate", url=url, wait="complete")

    def reload(self):
        self.do("reload", wait="complete")

    def go_back(self):
        self.do("traverseHistory", delta=-1)

    def go_forward(self):
        self.do("traverseHistory", delta=1)

    def set_viewport_size(self, viewport):
        self.do("setViewport", viewport=viewport)

    def evaluate(self, code):
        ran = self.send(
            "script.evaluate",
            expression=f"(async () => JSON.stringify(await ({code}) ?? null))()",
            target={"context": self.context},
            awaitPromise=True,
        )
        assert ran["type"] == "success", ran
        return json.loads(ran["result"]["value"])

    def click(self, selector):
        node = f"document.querySelector({json.dumps(selector)})"
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        self.evaluate(f"{node}.scrollIntoView({{block: 'center'}})")
        box = self.evaluate(f"{node}.getBoundingClientRect()")
        x, y = (int(box[a] + box[size] / 2) for a, size in (("x", "width"), ("y", "height")))
        press = [{"type": f"pointer{way}", "button": 0} for way in ("Down", "Up")]
        self.act("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press])

    def fill(self, selector, text):
        self.click(selector)
        self.evaluate("document.activeElement.select()")
        keys = "\ue003" + text  # Backspace comes first
        self.act("key", [{"type": f"key{way}", "value": k} for k in keys for way in ("Down", "Up")])


@contextmanager
def firefox(program, profile):
    """A tab of a Firefox with no window, which keeps its downloads in `profile / "downloads"`."""
    offline = 'user_pref("network.dns.disabled", true);\nuser_pref("network.proxy.type", 0);\n'
    (profile / "user.js").write_text(offline)  # or it would look for updates
    command = [program, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = (re.search(r"BiDi listening on (\S+)", line) for line in process.stderr)
            address = next(filter(None, said))[1] + "/session"
            with closing(websocket.create_connection(address, 60, suppress_origin=True)) as socket:
                tab = Tab(socket)
                allowed = {"type": "allowed", "destinationFolder": str(profile / "downloads")}
                tab.send("browser.setDownloadBehavior", downloadBehavior=allowed)
                yield tab
        finally:
            process.terminate()
