use super::*;

#[test]
fn settings_are_written_without_passwords() {
    let config = Config {
        path: Some("rtsp://me:hunter2@127.0.0.1/sky".into()),
        stream_options: Some("mode=caller passphrase=hunter2".into()),
        ..Config::default()
    };
    let text = toml::to_string(&config).unwrap();
    assert!(
        text.contains("rtsp://***@127.0.0.1/sky") && text.contains("caller") && !text.contains("hunter2")
    );
}

#[test]
#[cfg(not(feature = "video"))]
fn a_build_without_video_says_how_to_get_it() {
    let opened = StreamFeed::open(
        "rtsp://me:hunter2@127.0.0.1/",
        &Config::default(),
        &Bookmark::default(),
        BufferPool::on_heap(),
    );
    let message = format!("{:#}", opened.err().unwrap());
    assert!(message.contains("--features video") && !message.contains("hunter2"), "{message}");
}

#[cfg(feature = "video")]
mod with_ffmpeg {
    use jiff::Timestamp;

    use super::super::camera::{Camera, PASSWORD, RATE};
    use super::*;
    use crate::sources::FrameDropReason;
    use crate::sources::tests::{drop_reason, take, wait_until};

    const PATTERN: &str = "lavfi:testsrc=size=64x48:rate=50,realtime";

    fn open(address: &str, config: &Config, bookmark: &Bookmark) -> StreamFeed {
        StreamFeed::open(address, config, bookmark, BufferPool::on_heap()).unwrap()
    }

    fn times(frames: &[FeedFrame]) -> Vec<f64> {
        let seconds = |time: Timestamp| time.as_duration().as_secs_f64();
        frames.iter().filter_map(|frame| frame.origin.time.map(seconds)).collect()
    }

    #[test]
    fn a_device_is_numbered_dated_and_dropped_from() {
        let config = Config { stream_queue: 2, latency: 1000.0, ..Config::default() };
        let before = Timestamp::now().as_second() as f64;
        let mut stream = open(PATTERN, &config, &Bookmark::default());
        let status = stream.status();
        wait_until(|| status.get().waiting == 2);
        let mut frames = take(&mut stream, 1);
        while frames.iter().all(|frame| drop_reason(frame) != Some(FrameDropReason::Overload)) {
            thread::sleep(Duration::from_millis(100));
            frames.extend(take(&mut stream, 1));
        }
        while frames.last().is_some_and(|frame| frame.image.is_err()) {
            frames.extend(take(&mut stream, 1));
        }
        let after = Timestamp::now().as_second() as f64 + 2.0;
        assert!(times(&frames).iter().all(|time| (before..after).contains(&(time + 1000.0))));

        // With more latency the next frames come before the last, as if the clock had been set back.
        let config = Config { latency: 1030.0, ..config };
        stream = open(PATTERN, &config, &frames.last().unwrap().bookmark);
        frames.extend(take(&mut stream, 3));
        let times = times(&frames);
        let [.., last, next, _, _] = times[..] else { panic!("too few times: {times:?}") };
        assert!(next < last && next > before - 1030.0, "{times:?}");
        assert!(frames.iter().map(|frame| frame.origin.index).eq(0..frames.len() as u64));
    }

    #[test]
    #[ignore = "needs mediamtx"]
    fn rtsp_outlasts_a_server_that_is_absent_stopped_and_frozen() {
        let mut camera = Camera::off();
        let config = Config { stream_timeout: 3.0, stream_queue: 1000, ..Config::default() };
        let mut stream = open(&camera.url(), &config, &Bookmark::default());
        let status = stream.status();
        let has_failed = |cause: &str| {
            let state = status.get();
            let error = state.last_error.unwrap_or_default();
            assert!(!error.contains(PASSWORD));
            !state.connected && error.contains(cause)
        };
        let mut frames = Vec::new();
        let mut receive = || {
            wait_until(|| status.get().connected);
            frames.extend(take(&mut stream, status.get().waiting as usize + 10));
        };
        wait_until(|| has_failed("refused"));
        camera.start();
        receive();
        camera.stop_publisher();
        wait_until(|| has_failed("404"));
        camera.start_publisher();
        receive();
        camera.freeze();
        wait_until(|| has_failed("no frame came for 3 s"));
        camera.start();
        receive();
        camera.stop();
        wait_until(|| has_failed("refused"));

        assert!(status.get().reconnections >= 2);
        assert!(frames.iter().all(|frame| frame.image.is_ok() && !frame.origin.source.contains(PASSWORD)));
        let mut steps: Vec<f64> = times(&frames).windows(2).map(|pair| pair[1] - pair[0]).collect();
        steps.sort_by(f64::total_cmp);
        assert!(steps[0] > 0.0 && (steps[steps.len() / 2] * RATE - 1.0).abs() < 0.02, "{steps:?}");
    }

    #[test]
    #[ignore = "needs mediamtx"]
    fn rtsp_is_closed_even_while_it_hangs() {
        let mut camera = Camera::off();
        camera.start();
        let config = Config { stream_timeout: 3600.0, ..Config::default() };
        let mut stream = open(&camera.url(), &config, &Bookmark::default());
        take(&mut stream, 1);
        camera.freeze();
        let backlog = Arc::downgrade(&stream.backlog);
        drop(stream);
        wait_until(|| backlog.strong_count() == 0);
    }
}
