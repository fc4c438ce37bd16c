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
    let opened = Stream::open(
        "rtsp://me:hunter2@127.0.0.1/",
        &Config::default(),
        &Bookmark::default(),
        Pool::on_heap(),
    );
    let message = format!("{:#}", opened.err().unwrap());
    assert!(message.contains("--features video") && !message.contains("hunter2"), "{message}");
}

#[cfg(feature = "video")]
mod with_ffmpeg {
    use super::super::camera::{Camera, PASSWORD, RATE};
    use super::*;
    use crate::sources::DropReason;
    use crate::sources::tests::live::{dropped, take, wait_until};

    const PATTERN: &str = "lavfi:testsrc=size=64x48:rate=50,realtime";

    fn open(address: &str, config: &Config, bookmark: &Bookmark) -> StreamFeed {
        StreamFeed::open(address, config, bookmark, BufferPool::on_heap()).unwrap()
    }

    fn times(arrivals: &[FeedFrame]) -> Vec<f64> {
        let seconds = |time: Timestamp| time.as_duration().as_secs_f64();
        arrivals.iter().filter_map(|arrival| arrival.origin.time.map(seconds)).collect()
    }

    #[test]
    fn a_device_is_numbered_dated_and_dropped_from() {
        let config = Config { stream_queue: 2, latency: 1000.0, ..Config::default() };
        let before = Timestamp::now().as_second() as f64;
        let mut stream = open(PATTERN, &config, &Bookmark::default());
        let status = stream.status();
        wait_until(|| status.get().waiting == 2);
        let mut arrivals = take(&mut stream, 1);
        while arrivals.iter().all(|arrival| dropped(arrival) != Some(DropReason::Overload)) {
            thread::sleep(Duration::from_millis(100));
            arrivals.extend(take(&mut stream, 1));
        }
        while arrivals.last().is_some_and(|arrival| arrival.image.is_err()) {
            arrivals.extend(take(&mut stream, 1));
        }
        let after = Timestamp::now().as_second() as f64 + 2.0;
        assert!(times(&arrivals).iter().all(|time| (before..after).contains(&(time + 1000.0))));

        // With more latency, the next frames would come before the last.
        let config = Config { latency: 1030.0, ..config };
        stream = open(PATTERN, &config, &arrivals.last().unwrap().bookmark);
        arrivals.extend(take(&mut stream, 3));
        assert!(times(&arrivals).is_sorted_by(|a, b| a < b));
        assert!(arrivals.iter().map(|arrival| arrival.origin.index).eq(0..arrivals.len() as u64));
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
        let mut arrivals = Vec::new();
        let mut receive = || {
            wait_until(|| status.get().connected);
            arrivals.extend(take(&mut stream, status.get().waiting as usize + 10));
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
        assert!(
            arrivals.iter().all(|arrival| arrival.image.is_ok() && !arrival.origin.source.contains(PASSWORD))
        );
        let mut steps: Vec<f64> = times(&arrivals).windows(2).map(|pair| pair[1] - pair[0]).collect();
        steps.sort_by(f64::total_cmp);
        assert!(steps[0] > 0.0 && (steps[steps.len() / 2] * RATE - 1.0).abs() < 0.02, "{steps:?}");
    }

    #[test]
    #[ignore = "needs mediamtx"]
    fn rtsp_is_let_go_of_while_it_hangs() {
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
