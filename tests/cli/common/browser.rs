//! Headless Chromium.

use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::daemon::wait_for;

/// Its sandbox refuses root, which containers run as. It gets to see no host but ours.
const FLAGS: [&str; 6] = [
    "--headless",
    "--no-sandbox",
    "--no-proxy-server",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
];

/// The markup of the page at `url`, once its scripts have run. Fails if the console has anything to say.
pub fn rendered(url: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let output = Command::new("chromium")
        .args(FLAGS)
        .args(["--dump-dom", "--virtual-time-budget=3000", "--enable-logging=stderr"])
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(url)
        .output()
        .expect("chromium must be installed");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    String::from_utf8(output.stdout).unwrap()
}

/// One that is worked by mouse and keyboard, through its DevTools protocol. A script's exception fails the test.
pub struct Browser {
    child: RefCell<Child>,
    replies: RefCell<BufReader<ChildStdout>>,
    calls: Cell<u64>,
    profile: TempDir,
}

pub struct Tab<'a> {
    browser: &'a Browser,
    session: Value,
}

impl Browser {
    pub fn start() -> Self {
        let profile = TempDir::new().unwrap();
        // The protocol runs on the descriptors 3 and 4.
        let mut child = Command::new("sh")
            .args(["-c", r#"exec chromium --remote-debugging-pipe "$@" 3<&0 4>&1 >/dev/null 2>&1"#, "sh"])
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap()).into();
        let browser = Self { child: child.into(), replies, calls: Cell::new(0), profile };
        let downloads = json!({ "behavior": "allow", "downloadPath": browser.profile.path() });
        browser.call(None, "Browser.setDownloadBehavior", downloads);
        browser
    }

    pub fn open(&self, url: &str) -> Tab<'_> {
        let target =
            self.call(None, "Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let mut attached =
            self.call(None, "Target.attachToTarget", json!({ "targetId": target, "flatten": true }));
        let tab = Tab { browser: self, session: attached["sessionId"].take() };
        tab.call("Runtime.enable", json!({}));
        tab.call("Page.navigate", json!({ "url": url }));
        tab.wait_for_page_after(&json!("about:blank"));
        tab
    }

    /// Waits for a file of this name.
    pub fn download(&self, name: &str) -> PathBuf {
        wait_for(name, || Some(self.profile.path().join(name)).filter(|path| path.exists()))
    }

    fn call(&self, session: Option<&Value>, method: &str, params: Value) -> Value {
        let mut reply = self.reply(session, method, params);
        assert!(reply["error"].is_null(), "{method}: {reply}");
        reply["result"].take()
    }

    /// It holds a `result` or an `error`.
    fn reply(&self, session: Option<&Value>, method: &str, params: Value) -> Value {
        let id = self.calls.replace(self.calls.get() + 1);
        let mut call = json!({ "id": id, "method": method, "params": params });
        session.inspect(|&session| call["sessionId"] = session.clone());
        write!(self.child.borrow_mut().stdin.as_mut().unwrap(), "{call}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            self.replies.borrow_mut().read_until(0, &mut bytes).unwrap();
            bytes.pop().expect("chromium has ended, or is not installed");
            let message: Value = serde_json::from_slice(&bytes).unwrap();
            assert!(message["method"] != "Runtime.exceptionThrown", "{message}");
            if message["id"] == id {
                return message;
            }
        }
    }
}

impl Drop for Browser {
    /// It ends once its pipe is closed.
    fn drop(&mut self) {
        let _ = self.child.get_mut().wait();
    }
}

impl Tab<'_> {
    fn call(&self, method: &str, params: Value) -> Value {
        self.browser.call(Some(&self.session), method, params)
    }

    #[track_caller]
    pub fn evaluate(&self, script: &str) -> Value {
        let mut outcome =
            self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }));
        assert!(outcome["exceptionDetails"].is_null(), "{script}: {outcome}");
        outcome["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        wait_for(script, || (self.evaluate(script) == true).then_some(()));
    }

    /// Clicks a link, and waits until its page has loaded.
    pub fn follow(&self, selector: &str) {
        let address = self.evaluate("location.href");
        self.click(selector, 1);
        self.wait_for_page_after(&address);
    }

    /// A script that is sent while the page is being replaced ends in an error, so it is sent again.
    fn wait_for_page_after(&self, address: &Value) {
        let script = format!("location.href !== {address} && document.readyState === 'complete'");
        wait_for(&script, || {
            let reply =
                self.browser.reply(Some(&self.session), "Runtime.evaluate", json!({ "expression": script }));
            (reply["result"]["result"]["value"] == true).then_some(())
        });
    }

    /// What the first element that matches shows.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        self.evaluate(&format!("document.querySelector({selector:?}).innerText")).as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn wait_for_text(&self, selector: &str, text: &str) {
        self.wait_until(&format!("document.querySelector({selector:?})?.innerText.includes({text:?})"));
    }

    pub fn bring_to_front(&self) {
        self.call("Page.bringToFront", json!({}));
    }

    /// A single or a double click on the middle of an element.
    pub fn click(&self, selector: &str, clicks: u32) {
        let middle = self.evaluate(&format!(
            "{{ const node = document.querySelector({selector:?}); node.scrollIntoView({{ block: 'center' }});
            const box = node.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2] }}"
        ));
        for (count, kind) in
            (1..=clicks).flat_map(|count| [(count, "mousePressed"), (count, "mouseReleased")])
        {
            let event = json!({ "type": kind, "x": middle[0], "y": middle[1], "button": "left", "clickCount": count });
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub fn type_keys(&self, text: &str) {
        for key in text.chars() {
            self.call("Input.dispatchKeyEvent", json!({ "type": "keyDown", "key": key, "text": key }));
        }
    }

    /// Chooses a file for the page's file input.
    pub fn upload(&self, path: &Path) {
        let input =
            self.call("Runtime.evaluate", json!({ "expression": "document.querySelector('[type=file]')" }));
        self.call(
            "DOM.setFileInputFiles",
            json!({ "files": [path], "objectId": input["result"]["objectId"] }),
        );
    }

    /// Makes it as narrow as a phone, and says whether the page and each of its cards then fit.
    pub fn fits_a_phone(&self) -> bool {
        let phone = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", phone);
        self.evaluate("[...document.querySelectorAll('html, .card')].every((box) => box.scrollWidth <= box.clientWidth)")
            == true
    }
}
