//! The built-in pipelines against the truth of simulated nights.

use crate::common::{Device, Image, Night, Results, Score, list, on_each_device, rms, shift_rms};

on_each_device! {
    shifts_are_good_to_a_hundredth_of_a_pixel,
    movers_are_found_through_drift_and_weather,
    faint_movers_are_found,
    slow_movers_are_found_by_asteroids,
    velocities_are_against_the_stars,
    bright_movers_beyond_max_speed_are_listed_as_rejected,
    a_night_without_movers_has_no_track,
    a_cosmic_ray_in_the_warm_up_leaves_no_mark,
    every_method_finds_the_movers,
    every_method_leaves_about_the_noise,
    matched_leaves_the_noise_through_drift_and_weather,
}

fn shifts_are_good_to_a_hundredth_of_a_pixel(device: Device) {
    for scene in ["steady", "drift", "all"] {
        let night = Night::simulate(&format!("--scene {scene} --size 384x320 --frames 40"));
        let error = shift_rms(night.path(), &device.run("satellites", night.frames()));
        assert!(error <= 0.01, "{scene}: {error} px");
    }
}

fn movers_are_found_through_drift_and_weather(device: Device) {
    let night = Night::simulate("--scene all --size 401x333 --frames 90 --movers 10");
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(0);
}

fn faint_movers_are_found(device: Device) {
    let night = Night::simulate("--size 384x320 --frames 90 --movers 10 --snr 5");
    Score::new(night.path(), &device.run("satellites", night.frames())).assert_good(1);
}

fn slow_movers_are_found_by_asteroids(device: Device) {
    let night = Night::simulate("--scene slow --size 384x320 --frames 100 --movers 10 --first-mover 25");
    Score::new(night.path(), &device.run("asteroids", night.frames())).assert_good(1);
}

fn velocities_are_against_the_stars(device: Device) {
    let night = Night::simulate("--size 256x256 --frames 30 --movers 4 --snr 20 --speed 2 --drift 1");
    let velocities = device.run("satellites", night.frames()).table("tracks.csv").numbers(["vx", "vy"]);
    let speeds: Vec<f64> = velocities.iter().map(|[vx, vy]| vx.hypot(*vy)).collect();
    assert!(speeds.len() >= 3 && speeds.iter().all(|speed| (speed - 2.0).abs() < 0.05), "{speeds:?}");
}

fn bright_movers_beyond_max_speed_are_listed_as_rejected(device: Device) {
    let night = Night::simulate("--size 256x256 --frames 30 --movers 4 --snr 40 --speed 2");
    let results = device.run("satellites --set track.max_speed=1", night.frames());
    let rejected = results.table("rejected.csv");
    assert_eq!(results.table("tracks.csv").len(), 0);
    assert_eq!(rejected.column::<String>("reason"), ["too_fast"; 4]);
    assert!(rejected.numbers(["vx", "vy"]).iter().all(|[vx, vy]| (vx.hypot(*vy) - 2.0).abs() < 0.05));
}

fn a_night_without_movers_has_no_track(device: Device) {
    let night = Night::simulate("--scene all --size 384x320 --frames 100 --movers 0");
    for pipeline in ["satellites", "asteroids"] {
        let results = device.run(pipeline, night.frames());
        assert_eq!(results.statuses(), ["ok"; 100]);
        assert_eq!(results.table("tracks.csv").len(), 0, "{pipeline}");
    }
}

fn a_cosmic_ray_in_the_warm_up_leaves_no_mark(device: Device) {
    let night = Night::simulate("--size 192x192 --frames 16 --movers 0");
    let mut images = night.images();
    let places = (40..160).step_by(20);
    places.clone().for_each(|place| images[7].pixels[place * 192 + place] += 9000.0);
    let [plain, struck] = [Night::of(night.images()), Night::of(images)]
        .map(|night| Image::read(device.run("whiten", night.frames()).path().join("frames/f10.fits")));
    let marks = places.flat_map(|place| struck.around(place, place, 4).zip(plain.around(place, place, 4)));
    let brightest_mark = marks.map(|(struck, plain)| struck - plain).fold(0.0, f32::max);
    assert!(brightest_mark < 20.0, "{brightest_mark}");
}

fn every_method_finds_the_movers(device: Device) {
    let night = Night::simulate("--size 257x191 --frames 36 --movers 4 --snr 15");
    for method in ["matched", "polynomial", "regression", "median"] {
        for history in [4, 24] {
            println!("{method}, history {history}");
            let arguments = format!("satellites --set whiten.method={method} --set whiten.history={history}");
            Score::new(night.path(), &device.run(&arguments, night.frames())).assert_good(0);
        }
    }
}

fn every_method_leaves_about_the_noise(device: Device) {
    let night = Night::simulate("--size 320x256 --frames 40 --movers 0");
    for (method, sky, stars) in
        [("matched", 1.05, 1.1), ("median", 1.05, 1.6), ("regression", 1.25, 1.8), ("polynomial", 1.5, 2.2)]
    {
        println!("{method}");
        let results = device.run(&format!("whiten --set whiten.method={method}"), night.frames());
        Residuals::new(&night, &results).assert_within(sky, stars);
    }
}

fn matched_leaves_the_noise_through_drift_and_weather(device: Device) {
    let night = Night::simulate("--scene all --size 384x320 --frames 48 --movers 0");
    Residuals::new(&night, &device.run("whiten", night.frames())).assert_within(1.05, 1.35);
}

/// Whitened pixels over the photon noise of the raw ones, once the history is full.
#[derive(Default)]
struct Residuals {
    sky: Vec<f64>,
    stars: Vec<f64>,
    /// For each of `sky`, the raw pixel's own noise as its neighbours show it.
    raw_sky: Vec<f64>,
    blanks: usize,
}

impl Residuals {
    const SETTLED: usize = 25;
    /// Pixels. What drifts in over an edge has no history.
    const MARGIN: usize = 32;
    /// Electrons.
    const READ_NOISE: f32 = 6.0;
    const SATURATED: f32 = 60_000.0;

    fn new(night: &Night, results: &Results) -> Self {
        let mut residuals = Self::default();
        for path in list(night.frames()).iter().skip(Self::SETTLED).step_by(3) {
            let whitened = Image::read(results.path().join("frames").join(path.file_name().unwrap()));
            residuals.add(&Image::read(path), &whitened);
        }
        residuals
    }

    fn add(&mut self, raw: &Image, whitened: &Image) {
        let sky = median(raw.pixels.iter().copied());
        for y in Self::MARGIN..raw.height - Self::MARGIN {
            for x in Self::MARGIN..raw.width - Self::MARGIN {
                let [value, residual] = [raw, whitened].map(|image| image.pixels[y * raw.width + x]);
                let level = median(raw.around(x, y, 1));
                let in_sigma =
                    |excess: f32, light: f32| f64::from(excess / (light + Self::READ_NOISE.powi(2)).sqrt());
                let is_defect = value - level > 200.0 + (level - sky).max(0.0);
                if is_defect {
                    continue;
                } else if residual.is_nan() {
                    self.blanks += 1;
                } else if level < 1.1 * sky {
                    self.sky.push(in_sigma(residual, level));
                    self.raw_sky.push(in_sigma(value - level, level));
                } else if level > 1.5 * sky && raw.around(x, y, 10).all(|near| near < Self::SATURATED) {
                    self.stars.push(in_sigma(residual, value));
                }
            }
        }
    }

    #[track_caller]
    fn assert_within(&self, sky_limit: f64, star_limit: f64) {
        let [sky, stars, raw] =
            [&self.sky, &self.stars, &self.raw_sky].map(|values| rms(values.iter().copied()));
        // Any noise would have the right size; this shows that it is the frame's own, with the right sign.
        let products = self.sky.iter().zip(&self.raw_sky).map(|(whitened, raw)| whitened * raw);
        let correlation = products.sum::<f64>() / self.sky.len() as f64 / (sky * raw);
        println!("sky {sky:.3}, stars {stars:.3}, correlation {correlation:.3}, blanks {}", self.blanks);
        assert!((0.95..=sky_limit).contains(&sky) && (0.9..=star_limit).contains(&stars));
        assert!(correlation >= 0.85 / sky_limit && self.blanks <= self.sky.len() / 50);
    }
}

fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}
