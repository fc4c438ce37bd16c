//! What the tests of the stages share.

use super::case::{pixels, worst};
use crate::core::frame::FrameRecord;
use crate::stages::Config;

/// Makes a test for each back end from each `fn(&Device)`.
macro_rules! on_both_back_ends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::backend::{Device, DeviceRequest};

            #[test]
            fn cpu() {
                super::$test(&Device::Cpu);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                super::$test(&Device::open(DeviceRequest::Cuda(0)).unwrap());
            }
        }
    )*};
}
pub(crate) use on_both_back_ends;

/// A stage from its options in TOML, such as `type = 'noise', sigma = 2`.
pub fn stage(options: &str) -> Config {
    format!("{{ {options} }}").parse::<toml::Value>().unwrap().try_into().unwrap()
}

/// Holds the records' images to a reference, as [`worst`] measures it.
#[track_caller]
pub fn assert_pixels(records: &[FrameRecord], expected: impl IntoIterator<Item = f64>, limit: f64) {
    let error = worst(&pixels(records), &Vec::from_iter(expected));
    assert!(error <= limit, "the worst pixel is off by {error}");
}
