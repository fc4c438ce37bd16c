//! `skysift._native`: the library's calls, for the Python code beside it to wrap.

mod log;

use std::ffi::OsString;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use numpy::{IntoPyArray, PyArray2, PyArrayMethods, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use skysift::{Column, Error, Frame, Pipeline, Search, Table};

/// As in the command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How often a call that waits looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// NumPy's "not a time".
const NOT_A_TIME: i64 = i64::MIN;

type NamedColumns<'py> = Vec<(&'static str, Bound<'py, PyAny>)>;

enum Pixels<'py> {
    U8(PyReadonlyArray2<'py, u8>),
    U16(PyReadonlyArray2<'py, u16>),
    F32(PyReadonlyArray2<'py, f32>),
}

impl<'py> Pixels<'py> {
    /// A derived conversion would word an error for each type that does not fit. That runs Python code, and discards
    /// a Ctrl-C that arrives in it.
    fn of(array: &Bound<'py, PyAny>) -> PyResult<Self> {
        Ok(match (array.cast::<PyArray2<u8>>(), array.cast::<PyArray2<u16>>()) {
            (Ok(rows), _) => Self::U8(rows.try_readonly()?),
            (_, Ok(rows)) => Self::U16(rows.try_readonly()?),
            _ => Self::F32(array.extract()?),
        })
    }

    fn frame(&self) -> PyResult<Frame<'_>> {
        Ok(match self {
            Self::U8(rows) => Frame::from_u8(rows.shape()[1], rows.shape()[0], rows.as_slice()?),
            Self::U16(rows) => Frame::from_u16(rows.shape()[1], rows.shape()[0], rows.as_slice()?),
            Self::F32(rows) => Frame::from_f32(rows.shape()[1], rows.shape()[0], rows.as_slice()?),
        })
    }
}

/// It is `None` only while it is dropped.
#[pyclass(module = "skysift._native")]
struct NativeSearch(Option<Search>);

#[pymethods]
impl NativeSearch {
    #[new]
    fn new(
        py: Python,
        pipeline: &str,
        overrides: Vec<String>,
        device: &str,
        threads: usize,
    ) -> PyResult<Self> {
        log::collect();
        let device = device.parse().map_err(|error: Error| PyValueError::new_err(error.to_string()))?;
        let overrides = Vec::from_iter(overrides.iter().map(String::as_str));
        let start =
            || Pipeline::open(pipeline, &overrides)?.device(device).threads(threads).tables(true).start();
        Ok(Self(Some(py.detach(start).map_err(exception)?)))
    }

    fn push(
        &mut self,
        py: Python,
        array: &Bound<PyAny>,
        microseconds: Option<i64>,
        exposure: Option<f64>,
        wcs: &str,
    ) -> PyResult<()> {
        let pixels = Pixels::of(array)?;
        let mut frame = pixels.frame()?.wcs(wcs);
        if let Some(count) = microseconds {
            let span = Duration::from_micros(count.unsigned_abs());
            frame = frame.started_at(if count < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span });
        }
        if let Some(seconds) = exposure {
            let refuse = |_| PyValueError::new_err(format!("an exposure can't last {seconds} s"));
            frame = frame.exposure(Duration::try_from_secs_f64(seconds).map_err(refuse)?);
        }
        let search = self.when_ready(py)?;
        py.detach(|| search.push(frame)).map_err(exception)
    }

    fn finish(&mut self, py: Python) -> PyResult<()> {
        self.search().close();
        let search = self.when_ready(py)?;
        py.detach(|| search.finish()).map_err(exception)
    }

    fn tables<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<(&'static str, NamedColumns<'py>)>> {
        let converted = |Table { name, columns, .. }| {
            let columns = columns.into_iter().map(|(name, values)| Ok((name, array_of(py, values)?)));
            Ok((name, columns.collect::<PyResult<_>>()?))
        };
        self.search().tables().into_iter().map(converted).collect()
    }
}

impl NativeSearch {
    fn search(&mut self) -> &mut Search {
        self.0.as_mut().expect("it has not been dropped")
    }

    /// Waits without the GIL, and raises what a signal's handler does.
    fn when_ready(&mut self, py: Python) -> PyResult<&mut Search> {
        let search = self.search();
        while !py.detach(|| search.wait(SIGNAL_INTERVAL)) {
            py.check_signals()?;
        }
        Ok(search)
    }
}

impl Drop for NativeSearch {
    /// Dropping a search waits for its frames in hand, which must not hold up the interpreter.
    fn drop(&mut self) {
        let search = self.0.take();
        drop(thread::Builder::new().spawn(|| drop(search)));
    }
}

fn exception(error: Error) -> PyErr {
    match error {
        Error::Pipeline(cause) | Error::Frame(cause) => PyValueError::new_err(cause),
        other => PyRuntimeError::new_err(other.to_string()),
    }
}

/// Texts come as a list.
fn array_of(py: Python<'_>, column: Column) -> PyResult<Bound<'_, PyAny>> {
    let microseconds = |time: SystemTime| match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_micros() as i64,
        Err(before) => -(before.duration().as_micros() as i64),
    };
    match column {
        Column::Integers(values) => Ok(values.into_pyarray(py).into_any()),
        Column::Numbers(values) => Ok(values.into_pyarray(py).into_any()),
        Column::Times(times) => {
            Vec::from_iter(times.into_iter().map(|it| it.map_or(NOT_A_TIME, microseconds)))
                .into_pyarray(py)
                .call_method1("view", ("datetime64[us]",))
        }
        Column::Texts(texts) => texts.into_bound_py_any(py),
    }
}

/// Runs the command, and gives its exit status.
#[pyfunction]
fn run_command(py: Python, program: PathBuf, arguments: Vec<OsString>) -> u8 {
    py.detach(|| skysift::run_command(Some(program), &arguments))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<NativeSearch>()?;
    module.add_function(wrap_pyfunction!(log::take_warnings, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)
}
