//! Tells a stream's address from a path, and hides the passwords in one.

use std::ops::Range;

/// Stands in for a secret.
const HIDDEN: &str = "***";
/// A parameter is secret if its name, in any letter case, contains one of the parts or is one of the names.
const SECRET_PARTS: [&str; 9] =
    ["pass", "pwd", "pswd", "secret", "token", "auth", "credential", "streamid", "headers"];
const SECRET_NAMES: [&str; 8] = ["p", "pw", "pas", "key", "apikey", "sig", "signature", "cookies"];
/// FFmpeg's names for the kinds of device that deliver video.
const DEVICES: &[&str] = &["v4l2", "avfoundation", "dshow", "decklink", "libdc1394", "lavfi"];

/// The kind and the name of a device that is written as `v4l2:/dev/video0`, or for that kind as its path.
pub fn split_device(address: &str) -> Option<(&str, &str)> {
    let is_camera = ["/dev/video", "/dev/v4l/"].iter().any(|start| address.starts_with(start));
    address
        .split_once(':')
        .filter(|(kind, _)| DEVICES.contains(kind))
        .or(is_camera.then_some(("v4l2", address)))
}

/// Whether an input is a URL or a video device, and not a path to files.
pub fn is_stream(input: &str) -> bool {
    // A single letter is a Windows drive.
    let is_scheme = |scheme: &str| {
        scheme.len() > 1 && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '+')
    };
    input.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) || split_device(input).is_some()
}

/// `text` without the user and password of any URL in it, and cut off at the value of a secret parameter
/// of that, or of `stream_options`.
///
/// Passwords are often written unescaped, so no character is trusted to end one.
pub fn redact(text: &str) -> String {
    let start = ["://", "stream_options"].iter().filter_map(|mark| text.find(mark)).min();
    let secret = start.and_then(|start| Some(start + first_secret(&text[start..])?));
    let shown = &text[..secret.unwrap_or(text.len())];
    let tail = if secret.is_some() { HIDDEN } else { "" };
    match user_info(text).filter(|user| user.start < shown.len()) {
        Some(user) if user.end >= shown.len() => format!("{}{HIDDEN}", &text[..user.start]),
        Some(user) => format!("{}{HIDDEN}{}{tail}", &text[..user.start], &shown[user.end..]),
        None => format!("{shown}{tail}"),
    }
}

/// FFmpeg's options, cut off at the value of the first that is secret.
pub fn redact_options(options: &str) -> String {
    redact(&first_secret(options).map_or(options.into(), |start| format!("{}{HIDDEN}", &options[..start])))
}

fn user_info(text: &str) -> Option<Range<usize>> {
    let start = text.find("://")? + "://".len();
    Some(start..start + text[start..].rfind('@')?)
}

/// Where the value of the first secret parameter starts.
fn first_secret(text: &str) -> Option<usize> {
    text.match_indices('=').find_map(|(equals, _)| {
        let name = text[..equals]
            .rsplit(|letter: char| !letter.is_ascii_alphanumeric())
            .next()?
            .to_ascii_lowercase();
        let is_secret = SECRET_PARTS.iter().any(|part| name.contains(part)) || SECRET_NAMES.contains(&&*name);
        is_secret.then_some(equals + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_streams_from_paths() {
        for input in ["rtsp://camera/1", "RTSPS://camera", "udp://@:5000", "/dev/video0", "avfoundation:0"] {
            assert!(is_stream(input), "{input}");
        }
        for input in ["night/*.fits", "D://night", "21:14:05/frames", "/dev/shm/frames", "a/b://c", "://"] {
            assert!(!is_stream(input), "{input}");
        }
    }

    #[test]
    fn hides_every_spelling_of_a_password() {
        for (text, shown) in [
            ("rtsp://admin:hunter2@camera:554/live?channel=1", "rtsp://***@camera:554/live?channel=1"),
            ("rtsp://admin:h@n/t?e#r é@camera/live", "rtsp://***@camera/live"),
            ("rtsp://admin:hunterpass=2@camera/live", "rtsp://***"),
            ("http://camera/video?user=me&PWD=hun&ter2", "http://camera/video?user=me&PWD=***"),
            ("http://camera/video?password=hun@ter2", "http://***"),
            (
                "rtsp://me:a@camera/user=admin_password=hunter2_channel=1",
                "rtsp://***@camera/user=admin_password=***",
            ),
            (
                "--set source.path=srt://camera?passphrase=hunter2",
                "--set source.path=srt://camera?passphrase=***",
            ),
            ("--set source.stream_options=passphrase=hunter2", "--set source.stream_options=passphrase=***"),
            ("frames/me@home/pass=1", "frames/me@home/pass=1"),
            ("write TYPE.KEY=VALUE", "write TYPE.KEY=VALUE"),
        ] {
            assert_eq!(redact(text), shown);
            assert_eq!(redact(shown), shown);
        }
    }
}
