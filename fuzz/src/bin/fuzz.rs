//! libFuzzer, on the target that `$FUZZ_TARGET` names. `cargo xtask fuzz` builds and runs it.
//!
//! It first fills the folder `$FUZZ_CORPUS` with seeds from the files that `$FUZZ_FILES` lists.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use sframe_unwind_fuzz::{Target, TARGETS};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").expect("FUZZ_TARGET is not set");
    let target = TARGETS.iter().find(|target| target.name == name);
    target.expect("FUZZ_TARGET names no target")
});

fn sow() {
    let (Some(corpus), Some(files)) = (env::var_os("FUZZ_CORPUS"), env::var_os("FUZZ_FILES"))
    else {
        return;
    };
    let files = env::split_paths(&files).map(|path| fs::read(path).expect("a file is unreadable"));
    for (number, seed) in files.flat_map(|file| (TARGET.seeds)(&file)).enumerate() {
        let path = Path::new(&corpus).join(format!("seed-{number}"));
        fs::write(path, seed).expect("the corpus is not writable");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| (TARGET.run)(input));
