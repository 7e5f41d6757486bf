// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Files that are damaged, change, go away, or cannot be read.

use std::fs::{self, File};
use std::os::unix::fs::{chown, FileExt, MetadataExt};
use std::thread;
use std::time::Duration;

use anyhow::{ensure, Result};
use fastrand::Rng;
use nix::sys::signal::Signal;
use sframe_unwind_tests::elf::Elf;
use sframe_unwind_tests::process::{output, AS_USER};
use sframe_unwind_tests::{full, module, run, sframe, wait_until, workload, Background};

use crate::ioctls::as_user;
use crate::watch::{
    fresh_library, seconds, status, storm_stacks_are_right, storms, watched, Storm, PLUGIN,
};

/// The programs never read their own tables, so each must still give its usual result.
pub fn damaged_tables() -> Result<()> {
    let sound = Elf::read(&workload("stress/storm"))?;
    let sections = [".sframe", ".eh_frame", ".eh_frame_hdr"].map(|name| sound.section(name));
    let sections = sections.into_iter().collect::<Result<Vec<_>>>()?;
    let before = status()?.damaged_functions;
    let profile = watched("", |_| {
        for seed in 0..if full() { 600 } else { 30 } {
            let (mut rng, mut elf) = (Rng::with_seed(seed), sound.clone());
            for _ in 0..rng.usize(1..40) {
                let section = sections[rng.usize(..sections.len())];
                elf.bytes[section.offset + rng.usize(..section.size)] = rng.u8(..);
            }
            let path = format!("./damaged-{seed}");
            elf.save(&path)?;
            ensure!(output(&[&path])?.status.code() == Some(9), "seed {seed}");
        }
        storms(&["signals"])
    })?;
    ensure!(status()?.damaged_functions > before, "no damage was met");
    storm_stacks_are_right(&profile.select("sound", 1, |sample| sample.comm == "storm")?)
}

/// The file loses its tables again and again while they are being read. Its code stays.
pub fn library_truncated_while_mapped() -> Result<()> {
    let (path, whole) = (fresh_library("cut.so")?, Elf::read(&PLUGIN)?);
    let tables = whole.section(".eh_frame_hdr")?.offset;
    let profile = watched("", |_| {
        let storm = Storm::with(&[], "resident", &path)?;
        let file = File::options().write(true).open(&path)?;
        for _ in 0..seconds() * 10 {
            file.set_len(tables as u64 + 8)?;
            thread::sleep(Duration::from_millis(50));
            file.write_all_at(&whole.bytes[tables..], tables as u64)?;
            thread::sleep(Duration::from_millis(50));
        }
        // Truncation has cost it its relocated data, with or without the module.
        storm.0.signal(Signal::SIGKILL)
    })?;
    let in_library = |sample: &sframe_unwind_tests::Sample| {
        (sample.user.first()).is_some_and(|frame| frame.file.as_ref() == Some(&path))
    };
    profile.select("in the library", 10, in_library).map(drop)
}

/// A table holds no reference to its file.
pub fn file_system_unmounted_after_use() -> Result<()> {
    fs::create_dir("mount")?;
    let profile = watched("", |_| {
        for _ in 0..3 {
            run(&["mount", "-t", "tmpfs", "none", "mount"])?;
            let builds = status()?.builds;
            let storm = Storm::with(&[], "resident", &fresh_library("mount/plugin.so")?)?;
            wait_until("its table is built", || Ok(status()?.builds > builds))?;
            thread::sleep(Duration::from_millis(300));
            storm.finish()?;
            run(&["umount", "mount"])?;
        }
        Ok(())
    })?;
    let in_storm = |sample: &sframe_unwind_tests::Sample| sample.has("repeat");
    profile.select("complete", 10, in_storm).map(drop)
}

/// A process waits for its own file's server, as it would in a page fault. Nobody else does.
pub fn fuse_server_never_answers() -> Result<()> {
    module::reload()?;
    fs::create_dir("mount")?;
    let mut server = Background::spawn(&[&workload("stress/silent-fs"), "mount", &PLUGIN])?;
    ensure!(server.read_line()? == "mounted");
    let mut victim = Storm::with(&[&AS_USER, "none"], "resident", "mount/plugin.so")?;
    let pid = victim.0.pid();
    server.write_line("be silent")?;
    ensure!(server.read_line()? == "silent");

    let profile = watched("", |_| {
        wait_until("a build waits for the server", || {
            Ok(status()?.failed_builds > 0)
        })?;
        ensure!(sframe(&["stack", &pid.to_string()])?.contains("no_table"));
        Storm::with(&[], "dlopen", &fresh_library("other.so")?)?.finish()?;
        storms(&["threads", "resident"])
    })?;
    storm_stacks_are_right(&profile.select("of others", 1, |sample| sample.pid != pid)?)?;
    ensure!(
        module::unload().is_err(),
        "the module went with a task inside"
    );

    victim.0.signal(Signal::SIGKILL)?;
    victim.0.wait()?;
    wait_until("the module can go", || Ok(module::unload().is_ok()))?;
    module::load()?;
    server.write_line("end")?;
    ensure!(server.wait()?.success());
    Ok(())
}

/// `chown` with no new owner moves the ctime, and needs no right to the file.
pub fn stranger_touches_a_library() -> Result<()> {
    let path = fresh_library("touched.so")?;
    let ctime = || fs::metadata(&path).map(|file| (file.ctime(), file.ctime_nsec()));
    let profile = watched("", |_| {
        let storm = Storm::with(&[], "resident", &path)?;
        let (before, first) = (status()?.failed_builds, ctime()?);
        as_user(1000, 1000, || {
            for _ in 0..100 {
                chown(&path, None, None)?;
                thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        })?;
        ensure!(ctime()? != first, "the ctime stands still");
        ensure!(status()?.failed_builds == before, "the file was refused");
        storm.finish()
    })?;
    storm_stacks_are_right(&profile)
}
