//! The `kernel` stage, which runs a user's own CUDA function.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::common::*;

const EXAMPLE: &str = "pipelines/examples/crosstalk.toml";
const PTX: &str = include_str!("../../pipelines/examples/crosstalk.ptx");
const SOURCE: &str = include_str!("../../pipelines/examples/crosstalk.cu");
const NEEDS_GPU: &str = "CUDA code needs a GPU, and can't run on the CPU";

/// A function that stores the float with these `bits` at `offset` bytes into `out`, and leaves the rest alone.
fn storing(offset: u64, bits: &str) -> String {
    format!(
        ".version 8.0\n.target sm_75\n.address_size 64\n\
         .visible .entry store(.param .u64 a, .param .u64 b, .param .u32 c, .param .u32 d, .param .u64 e)\n\
         {{\n.reg .b64 %out;\nld.param.u64 %out, [a];\nadd.u64 %out, %out, {offset};\n\
         st.f32 [%out], 0f{bits};\nret;\n}}\n"
    )
}

/// Writes a file, and gives the flag that names it.
fn file_flag(folder: &Path, name: &str, code: impl AsRef<[u8]>) -> String {
    fs::write(folder.join(name), code).unwrap();
    format!("--set kernel.file={}", folder.join(name).display())
}

/// `skysift check` on the example, with other code.
#[track_caller]
fn check(status: i32, name: &str, code: impl AsRef<[u8]>, flags: &str) -> Exit {
    let folder = TempDir::new().unwrap();
    let flags = format!("{} {flags}", file_flag(folder.path(), name, code));
    Exit::expect(status, skysift(&["check", EXAMPLE]).args(flags.split_whitespace()))
}

#[test]
fn without_a_gpu_each_command_refuses_it_before_any_work() {
    let folder = TempDir::new().unwrap();
    for (name, device) in
        ["run", "batch", "daemon"].into_iter().flat_map(|name| [(name, "cpu"), (name, "auto")])
    {
        let mut command = skysift(&[name, EXAMPLE, "--quiet", "--device", device, "--input", TESTDATA]);
        command.arg("--output").arg(folder.path().join("results")).env("CUDA_VISIBLE_DEVICES", "");
        let exit = Exit::expect(2, &mut command);
        exit.assert_logged_once(NEEDS_GPU);
        exit.assert_logged_once("NVIDIA driver");
        assert!(list(&folder).is_empty(), "{name}");
    }
    Exit::expect(2, &mut skysift(&["bench", EXAMPLE, "--device", "cpu"])).assert_logged_once(NEEDS_GPU);
    Exit::expect(1, &mut skysift(&["bench", "kernel", "--device", "cpu"])).assert_logged_once(NEEDS_GPU);
}

#[test]
fn ptx_is_read_however_it_was_saved_or_compiled() {
    let utf16 = format!("\u{feff}{PTX}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for code in [
        format!("\u{feff}{}", PTX.replace('\n', "\r\n")).into_bytes(),
        [b"// .entry caf\xe9()\n", PTX.as_bytes()].concat(),
        PTX.replace(".param .u64 ", ".param .b64 .ptr .global .align 4 ").into_bytes(),
        utf16,
    ] {
        check(0, "MINE.PTX", code, "");
    }
    check(0, "two.ptx", PTX.to_owned() + &storing(0, "0"), "--set kernel.function=store");
}

#[test]
fn a_function_that_is_missing_or_has_other_parameters_is_refused() {
    let (store, many) = (storing(0, "0"), format!("--set kernel.numbers=[{}]", "1,".repeat(65)));
    for (code, flags, reason) in [
        (PTX, "--set kernel.function=other", "must name one of its functions: `crosstalk`"),
        (&(PTX.to_owned() + &store), "", "must name one of its functions: `crosstalk`, `store`"),
        (&PTX.replace("crosstalk", "_Z9crosstalkPf"), "", "that is not extern \"C\""),
        (&store.replace(", .param .u64 e", ""), "", "`store` has the wrong signature"),
        (&store.replace(".u32 c", ".f32 c"), "", "void store(float* out, const float* in, int width"),
        (&store.replace(".u64 e", ".u64 e[4]"), "", "`store` has the wrong signature"),
        (SOURCE, "", "it has no function"),
        ("\x7fELF\0", "", "it is not text"),
        (PTX, &many, "takes up to 64 numbers"),
        (PTX, "--set kernel.numbers=[1e39]", "within the range of a float"),
    ] {
        check(2, "mine.ptx", code, flags).assert_logged_once(reason);
    }
    check(2, "mine.cubin", PTX, "").assert_logged_once("must end in .cu or .ptx");
}

#[test]
#[ignore = "needs NVRTC"]
fn a_source_is_compiled_and_its_errors_have_their_lines() {
    check(0, "mine.cu", format!("\u{feff}{}", SOURCE.replace('\n', "\r\n")), "");
    check(0, "mine.cu", SOURCE.replace("float* out", "float* __restrict__ out") + "// No line break", "");
    let line = 1 + SOURCE.lines().position(|line| line.contains("- ghosts")).unwrap();
    for (old, new, reason) in [
        ("- ghosts", "- ghost", &*format!("mine.cu({line}): error: identifier \"ghost\" is undefined")),
        ("float* out", "double* out", "`crosstalk` has the wrong signature"),
        ("extern \"C\" ", "", "that is not extern \"C\""),
        ("__global__", "__device__", "it has no function"),
        ("// A blank", "#include \"mine.cu\"\n// A blank", "mine.cu(6): catastrophic error"),
    ] {
        check(2, "mine.cu", SOURCE.replace(old, new), "").assert_logged_once(reason);
    }
}

/// A night with one mover, as it is and with a ghost of this share of everything.
fn nights_with_ghosts(share: f32) -> [Night; 2] {
    let images = Night::simulate("--scene all --size 256x192 --frames 40 --movers 1 --snr 400").images();
    let ghosted = images.iter().map(|image| {
        let rows = image.pixels.chunks(image.width);
        let pairs = rows.flat_map(|row| row.iter().zip(row.iter().rev()));
        Image { pixels: pairs.map(|(own, mirrored)| own + share * mirrored).collect(), ..image.clone() }
    });
    [Night::of(images.clone()), Night::of(ghosted)]
}

fn crosstalk(device: Device) {
    let [clean, ghosted] = nights_with_ghosts(0.05);
    let count = |results: Results| results.table("tracks.csv").len();
    let counts = [&clean, &ghosted].map(|night| count(device.run("satellites", night.frames())));
    assert!(counts[0] == 1 && counts[1] > 1, "{counts:?}");
    let example = format!("{EXAMPLE} --set kernel.numbers=[0.05]");
    if device == CPU {
        device.run_expecting(2, &example, ghosted.frames()).exit.assert_logged_once(NEEDS_GPU);
    } else {
        assert_eq!(count(device.run(&example, ghosted.frames())), 1);
    }
}
on_each_device!(crosstalk);

/// The night's pointing jumps, which halts the executor.
#[test]
#[ignore = "needs a GPU"]
fn a_function_that_changes_nothing_may_stand_anywhere() {
    let night = Night::simulate("--scene all --size 203x157 --frames 40 --movers 3 --snr 20");
    let [pipeline, ptx] = ["mine.toml", "mine.ptx"].map(|name| night.path().join(name));
    fs::write(ptx, PTX).unwrap();
    Image::filled(203, 157, 0.0).write(night.path().join("zero.fits"));
    for place in 0..4 {
        let [expected, found] = ["'add', with = 'zero.fits'", "'kernel', file = 'mine.ptx'"].map(|op| {
            let mut stages = vec!["'shift'", "'whiten'", "'detect'", "'track'"];
            stages.insert(place, op);
            fs::write(&pipeline, format!("stage = [{{ type = {} }}]", stages.join(" }, { type = "))).unwrap();
            CUDA.run(pipeline.to_str().unwrap(), night.frames())
        });
        assert_same_tables(found.path(), expected.path());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn what_is_not_written_stays_and_faults_are_errors() {
    let night = Night::of([1.0, 2.0].map(|value| Image::filled(37, 21, value)));
    let pipeline = night.path().join("mine.toml");
    fs::write(&pipeline, "stage = [{ type = 'kernel' }]\nsink = [{ type = 'frames' }]").unwrap();
    let run = |status, code: String| {
        let flag = file_flag(night.path(), "mine.ptx", code);
        CUDA.run_expecting(status, &format!("{} {flag}", pipeline.display()), night.frames())
    };
    let with_infinity = run(0, storing(4, "7F800000"));
    let mut pixels = Image::read(with_infinity.path().join("frames/f1.fits")).pixels;
    assert!(pixels.remove(1).is_nan() && pixels == [2.0; 37 * 21 - 1]);

    let refused = run(2, storing(0, "00000000").replace("ret;", "nonsense;"));
    refused.exit.assert_logged_once("line 10");
    assert!(list(refused.path()).is_empty());
    let misaligned = run(1, storing(1, "00000000")).exit.log;
    assert!(misaligned.contains("misaligned address") && !misaligned.contains("panicked"), "{misaligned}");
}
