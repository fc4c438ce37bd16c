//! Tells a stream's address from a path, and hides the passwords in one, even if it is mistyped.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Result, bail};

/// Stands in for a secret.
const HIDDEN: &str = "***";
/// The schemes that are known without their `://`.
const SCHEMES: &[&str] = &["rtsp", "rtsps", "rtmp", "rtmps", "rtp", "http", "https", "srt", "tcp", "udp"];
/// FFmpeg's names for the kinds of device that deliver video.
const DEVICES: &[&str] = &["v4l2", "avfoundation", "dshow", "decklink", "libdc1394", "lavfi"];
/// FFmpeg's options that are known to hold no secret.
const PUBLIC_OPTIONS: &[&str] =
    &["video_size", "framerate", "pixel_format", "input_format", "rtsp_transport", "mode", "buffer_size"];
/// What may stand before an address in a message, a flag or a line of TOML, besides white space.
const DELIMITERS: [char; 4] = ['"', '\'', '`', '='];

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
    is_url(input) || split_device(input).is_some()
}

fn is_url(text: &str) -> bool {
    // A single letter is a Windows drive.
    let is_scheme = |scheme: &str| {
        scheme.len() > 1 && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '+')
    };
    text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme))
}

/// Refuses a camera's address where a path belongs. As a path, its password would go into messages and files.
pub fn ensure_not_address(text: &str) -> Result<()> {
    let shown = redact(text);
    if is_url(text) {
        bail!("{shown} is a stream, which has no end; follow it with `skysift daemon PIPELINE --input URL`");
    } else if shown != text && !Path::new(text).exists() {
        bail!("{shown} looks like a mistyped URL; write it as rtsp://user:password@camera/stream");
    }
    Ok(())
}

/// `text` without the user and password of any address in it, and cut off at that address's first parameter
/// value, or at the first secret of `stream_options`.
///
/// Passwords are often written unescaped, so no character is trusted to end one.
pub fn redact(text: &str) -> String {
    // Only its start, since it may be mistyped too.
    const OPTIONS: &str = "stream_opt";
    let is_delimiter = |letter: char| letter.is_whitespace() || DELIMITERS.contains(&letter);
    let word_starts = text.match_indices(is_delimiter).map(|(at, delimiter)| at + delimiter.len());
    for start in [0].into_iter().chain(word_starts) {
        let (before, rest) = text.split_at(start);
        if starts_with_address(rest) {
            return format!("{before}{}", redact_address(rest));
        }
        let (word, after) = rest.split_at(rest.find(is_delimiter).unwrap_or(rest.len()));
        if word.to_ascii_lowercase().contains(OPTIONS) {
            let options = after.trim_start().strip_prefix('=').unwrap_or(after);
            return format!("{}{}", &text[..text.len() - options.len()], redact(&redact_options(options)));
        }
    }
    text.to_owned()
}

/// The `words` of a command, each as [`redact`] leaves it. A space in a password may have split an address.
pub fn redact_words(words: &[String]) -> Vec<String> {
    let mut shown = Vec::from_iter(words.iter().map(|word| redact(word)));
    let address = words.iter().zip(&shown).position(|(word, shown)| word != shown && !word.contains('@'));
    if let Some(first) = address
        && let Some(last) = words.iter().rposition(|word| word.contains('@')).filter(|&last| last > first)
    {
        shown[first + 1..=last].fill(HIDDEN.into());
    }
    shown
}

/// FFmpeg's options, cut off at the value of the first that may be secret.
pub fn redact_options(options: &str) -> String {
    let is_public = |before: &str| {
        let name = before.rsplit(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').next();
        name.is_some_and(|name| PUBLIC_OPTIONS.contains(&name))
    };
    match options.match_indices('=').find(|&(equals, _)| !is_public(&options[..equals])) {
        Some((equals, _)) => format!("{}={HIDDEN}", &options[..equals]),
        None => options.to_owned(),
    }
}

/// Whether the first word is a URL, or has a part that only a URL has: a scheme, a host, a password or a query.
fn starts_with_address(text: &str) -> bool {
    let word = text.trim_start_matches(['<', '(']).split(char::is_whitespace).next().unwrap_or_default();
    // What follows `=` is tried as a word of its own.
    let word = word.split_once('=').map_or(word, |(key, _)| &word[..=key.len()]);
    let (head, has_path) = word.split_once(['/', '\\']).map_or((word, false), |(head, _)| (head, true));
    let (host, port) = head.split_once(':').unwrap_or((head, ""));
    let is_host = host.parse::<Ipv4Addr>().is_ok() || port.parse::<u16>().is_ok();
    let has_scheme = SCHEMES.contains(&host.trim_end_matches(';').to_ascii_lowercase().as_str());
    // A password may hold any character, so its `@` may lie beyond the word.
    let user = word.split_once("//").map_or(word, |(_, rest)| rest).split('/').next().unwrap_or_default();
    let has_user = user.split_once(':').is_some_and(|(_, password)| !password.is_empty());
    let has_password = (has_user && text.contains('@'))
        || word.split('/').any(|part| part.split_once(':').is_some_and(|(_, rest)| rest.contains('@')));
    let has_query = word.ends_with('=') && word.rsplit('/').next().is_some_and(|last| last.contains('?'));
    let is_quoted = word.starts_with(DELIMITERS);
    !is_quoted && (is_url(word) || (has_path && (has_scheme || is_host)) || has_password || has_query)
}

fn redact_address(address: &str) -> String {
    let scheme = if is_url(address) { address.find("://").map_or(0, |colon| colon + "://".len()) } else { 0 };
    let (scheme, rest) = address.split_at(scheme);
    // Some cameras take their parameters in the path, and a query may be a bare token.
    let named = rest
        .find('=')
        .filter(|&equals| rest[..equals].split_once('?').is_none_or(|(_, name)| !name.contains('&')));
    let value = named.or(rest.find('?')).map(|mark| mark + 1);
    let (shown, tail) = value.map_or((rest, ""), |value| (&rest[..value], HIDDEN));
    match rest.rfind('@') {
        // An `@` among the parameters may as well end a password that looks like them.
        Some(at) if at >= shown.len() => format!("{scheme}{HIDDEN}"),
        at if has_word_for_port(&rest[at.map_or(0, |at| at + 1)..]) => format!("{scheme}{HIDDEN}"),
        Some(at) if at > 0 => format!("{scheme}{HIDDEN}{}{tail}", &shown[at..]),
        _ => format!("{scheme}{shown}{tail}"),
    }
}

/// Whether the host that `text` starts with has something else for a port, as when the `@` after a password is lost.
fn has_word_for_port(text: &str) -> bool {
    let mut parts = text.split(['/', '\\', '?', ' ']).filter(|part| !part.is_empty());
    let is_scheme = |part: &&str| SCHEMES.contains(&part.trim_end_matches([':', ';']));
    let host = parts.find(|part| !is_scheme(part)).unwrap_or_default();
    // An IPv6 address has colons of its own, and a sentence may go on after the port.
    let host = host.strip_prefix('[').and_then(|rest| rest.split_once(']')).map_or(host, |(_, rest)| rest);
    let port = host
        .split_once(':')
        .map_or("", |(_, port)| port.trim_end_matches(|letter: char| letter.is_ascii_punctuation()));
    !port.is_empty() && port.parse::<u16>().is_err()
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
            ("rtsp://admin:hunter2@camera:554/live", "rtsp://***@camera:554/live"),
            ("rtsp://admin:h@n/t?e#r é@camera/live", "rtsp://***"),
            ("rtsp://admin:h@n/te#r é@camera/live", "rtsp://***@camera/live"),
            ("rtsp://admin:hunterpass=2@camera/live", "rtsp://***"),
            ("http://camera/video?jwt=hun&ter2", "http://camera/video?jwt=***"),
            ("http://camera/video?hunter2", "http://camera/video?***"),
            ("http://camera/video?hunter2&size=1", "http://camera/video?***"),
            ("rtsp://admin:hunter2/camera/live", "rtsp://***"),
            ("rtsp://admin:hunter2%40camera", "rtsp://***"),
            ("rtsp://camera@admin:hunter2/live", "rtsp://***"),
            ("rtsp//admin:hunter2.camera/live", "***"),
            ("source.stream_option=passphrase=hunter2", "source.stream_option=passphrase=***"),
            ("`stream_options` is not { key = \"hunter2\" }", "`stream_options` is not { key =***"),
            ("http://camera/video?password=hun@ter2", "http://***"),
            ("rtsp://me:a@camera/user=admin_password=hunter2_channel=1", "rtsp://***@camera/user=***"),
            ("--set source.path=srt://camera?key=hunter2", "--set source.path=srt://camera?key=***"),
            ("path = \"admin:hun ter2@camera/live\"", "path = \"***@camera/live\""),
            ("--set source.stream_options=passphrase=hunter2", "--set source.stream_options=passphrase=***"),
            ("stream_options = \"mode=caller x=hunter2\"", "stream_options = \"mode=caller x=***"),
        ] {
            assert_eq!(redact(text), shown);
            assert_eq!(redact(shown), shown);
        }
    }

    #[test]
    fn a_mistyped_url_is_refused_without_its_password() {
        let schemes =
            ["", "//", "rtsp:/", "rtsp:", "rtsp//", "rtsp;//", "rtsp:\\\\", "rstp//", " rtsp://", "<rtsp://"];
        let rests =
            ["me:hunter2@camera/v", "me:hun/ter2@camera", "me:a=hunter2@camera", "camera/v?psw=hunter2"];
        let texts = schemes.iter().flat_map(|scheme| rests.map(|rest| format!("{scheme}{rest}")));
        let in_paths =
            ["10.0.0.9/user=me_password=hunter2", "camera:554/user=me&pw=hunter2", "rtsp:/c/pw=hunter2"];
        for text in texts.chain(in_paths.map(String::from)) {
            let refusal = ensure_not_address(&text).expect_err(&text).to_string();
            assert!(!refusal.contains("ter2"), "{text}: {refusal}");
        }
    }

    #[test]
    fn hides_a_password_that_the_shell_split() {
        let shown =
            |command: &str| redact_words(&Vec::from_iter(command.split(' ').map(String::from))).join(" ");
        assert_eq!(shown("-i rtsp://me:hun te r2@camera -o out"), "-i rtsp://*** *** *** -o out");
        assert_eq!(shown("-i rtsp://me:pw@camera -o me@home"), "-i rtsp://***@camera -o me@home");
    }

    #[test]
    fn leaves_paths_and_sentences_alone() {
        for text in [
            "frames/me@home/pass=1",
            "night?/exposure=30/*.fits",
            "/data/21:14:05/me@home",
            "10.0.0.9/frames",
            "out//gain=2",
            "write TYPE.KEY=VALUE",
            "north.toml:3: did you mean `history`? It is whiten.history=24",
            "lavfi:testsrc=size=64x64",
        ] {
            assert_eq!(redact(text), text);
            ensure_not_address(text).unwrap();
        }
        for text in
            ["udp://@:5000", "tcp://[::1]:80/a:b", "`rtsp://camera:554`: refused", "rtsp://camera: refused"]
        {
            assert_eq!(redact(text), text);
        }
    }
}
