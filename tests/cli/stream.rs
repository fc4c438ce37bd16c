//! The daemon on a live stream.

use std::fs;

use tempfile::TempDir;

use crate::common::{Exit, SEARCH, skysift};

#[test]
fn no_message_about_a_pipeline_or_an_input_holds_a_password() {
    let (folder, url) = (TempDir::new().unwrap(), "rtsp://admin:hunter2@127.0.0.1/sky");
    for (name, quote) in [("good.toml", "'"), ("bad.toml", "")] {
        fs::write(folder.path().join(name), format!("{SEARCH}[source]\npath = '{url}{quote}")).unwrap();
    }
    for (status, arguments) in [
        (0, "check ./good.toml".to_owned()),
        (2, "check bad.toml".to_owned()),
        (2, format!("check satellites --set source.pth={url}")),
        (1, "run good.toml --output out".to_owned()),
    ] {
        let exit = Exit::expect(status, skysift(&[]).args(arguments.split(' ')).current_dir(folder.path()));
        let said = exit.stdout + &exit.log;
        assert!(said.contains("rtsp://***@127.0.0.1/sky") && !said.contains("hunter2"), "{said}");
        assert!(!said.contains("/rtsp"), "{said}");
    }
}

#[test]
fn a_mistyped_url_or_command_shows_no_password_and_writes_nothing() {
    let folder = TempDir::new().unwrap();
    let url = "rtsp://admin:hunter2@127.0.0.1/sky";
    let mut commands = Vec::from(
        [
            "inspect",
            "merge",
            "daemon satellites",
            "daemon satellites -i in -o",
            "batch satellites -o out -i",
            "daemon satellites --inptu",
            "run satellites --device",
            "daemon",
        ]
        .map(|start| format!("{start} {url}")),
    );
    for mistyped in [&url["rtsp://".len()..], &url.replace("//", "/"), "127.0.0.1/sky?jwt=hunter2"] {
        commands.push(format!("daemon satellites -o out -i {mistyped}"));
        commands.push(format!("daemon satellites -o out --set source.path={mistyped}"));
    }
    for command in commands {
        let exit = Exit::expect(2, skysift(&[]).args(command.split(' ')).current_dir(folder.path()));
        let said = exit.stdout + &exit.log;
        assert!(!said.is_empty() && !said.contains("hunter2"), "{command}: {said}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "{command}");
    }
}

#[cfg(feature = "video")]
mod with_ffmpeg {
    use jiff::Timestamp;

    use super::*;
    use crate::common::{CPU, Camera, Daemon, PASSWORD, RATE, Table, snapshot, wait_for};

    #[test]
    fn every_drop_is_in_the_table_and_the_metrics() {
        let output = TempDir::new().unwrap();
        // It makes frames as fast as it can.
        let source = "lavfi:color=gray:size=512x512:rate=1000";
        let daemon =
            Daemon::start(&mut CPU.daemon("satellites --set source.stream_queue=2", source, output.path()));
        let counted = wait_for("drops", || {
            let metrics = daemon.get("/metrics").1;
            let line = metrics.lines().find(|line| line.contains("status=\"dropped\""))?;
            line.rsplit(' ').next()?.parse::<usize>().ok().filter(|&count| count > 0)
        });
        daemon.stop();
        let frames = Table::read(output.path().join("frames.csv"));
        assert_eq!(frames.column::<usize>("frame"), Vec::from_iter(0..frames.len()));
        let dropped = frames.column::<String>("status").iter().filter(|status| *status == "dropped").count();
        assert!((counted..frames.len()).contains(&dropped), "{dropped} of {}", frames.len());
    }

    #[test]
    #[ignore = "needs mediamtx"]
    fn rtsp_is_followed_through_every_failure_and_its_password_is_nowhere() {
        let (mut camera, output, began) = (Camera::off(), TempDir::new().unwrap(), Timestamp::now());
        let url = camera.url();
        let start = || {
            Daemon::start(&mut CPU.daemon(
                "satellites -vv --set source.stream_timeout=3",
                &url,
                output.path(),
            ))
        };
        let daemon = start();
        let mut shown = String::new();
        let mut fail_and_recover = |camera: &mut Camera, cause: &str, recover: fn(&mut Camera)| {
            daemon.wait_for_log(cause);
            wait_for("ill health", || (daemon.get("/healthz").0 == 503).then_some(()));
            shown.extend(
                ["/", "/healthz", "/metrics", "/api/status", "/api/tracks"].map(|route| daemon.get(route).1),
            );
            let frames = daemon.status()["frames"].as_u64().unwrap() as usize;
            recover(camera);
            daemon.wait_for_frames(frames + 40);
        };
        fail_and_recover(&mut camera, "refused", Camera::start);
        camera.stop_publisher();
        fail_and_recover(&mut camera, "it has ended", Camera::start_publisher);
        camera.freeze();
        fail_and_recover(&mut camera, "no frame came for 3 s", Camera::start);
        camera.stop();
        fail_and_recover(&mut camera, "refused", Camera::start);
        camera.freeze();
        shown += &daemon.stop();

        let before = Table::read(output.path().join("frames.csv")).len();
        camera.start();
        let daemon = start();
        daemon.wait_for_frames(before + 10);
        shown += &daemon.stop();
        shown.extend(snapshot(output.path()).values().map(|bytes| String::from_utf8_lossy(bytes)));
        assert!(shown.contains("rtsp://***@127.0.0.1") && !shown.contains(PASSWORD));
        let frames = Table::read(output.path().join("frames.csv"));
        assert_eq!(frames.column::<usize>("frame"), Vec::from_iter(0..frames.len()));
        let times = frames.column::<Timestamp>("time");
        let is_on_beat =
            |pair: &&[Timestamp]| (pair[1].duration_since(pair[0]).as_secs_f64() * RATE - 1.0).abs() < 0.02;
        assert!(times.windows(2).filter(is_on_beat).count() > times.len() / 2);
        assert!(
            times.is_sorted()
                && began < times[0]
                && times[times.len() - 1].as_second() <= Timestamp::now().as_second()
        );
    }
}
