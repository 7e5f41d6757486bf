//! Functions without a symbol, and libraries inside an archive.

use std::fs;
use std::io::Read;
use std::process::Command;

use serde_json::json;

use crate::support::{run, Program, Sample, Scene, BASE, PID};

const SOURCE: &str = "\
static __attribute__((noipa)) int inner(int x) { return x * x + 3; }
static __attribute__((noipa)) int middle(int x) { return inner(x) * x; }
int outer(int x) { return middle(x) * x; }
";

/// Returns a stripped library, whose former symbols the result still knows.
fn stripped(scene: &Scene, flags: &[&str]) -> Program {
    strip(scene, Program::compile(scene.path("app.so"), SOURCE, flags))
}

fn strip(scene: &Scene, app: Program) -> Program {
    let image = scene.path("stripped");
    run(Command::new("strip").arg("-o").args([&image, &app.path]));
    fs::write(&app.path, fs::read(image).unwrap()).unwrap();
    app
}

#[test]
fn each_has_its_own_row_in_every_format_without_the_file() {
    for flags in [
        &[][..],
        &["-Wl,--build-id=none", "-Wl,-Ttext-segment=0x400000"],
    ] {
        let mut scene = Scene::new();
        let app = stripped(&scene, flags);
        let [inner, middle] = ["inner", "middle"].map(|it| app.start(it) - BASE);
        let [inner, middle] = [inner, middle].map(|start| format!("app.so+{start:#x}"));
        scene.map(&app, PID, 0);
        let mut stack = app.stack(&["inner", "middle", "outer"]);
        scene.add(&Sample::at(1, stack.clone()));
        stack[0] += 4;
        scene.add(&Sample::at(2, stack));
        let folded = format!("app;outer;{middle};{inner} 2\n");
        assert_eq!(scene.folded(&[]), folded);
        fs::remove_file(&app.path).unwrap();
        scene.finish(3);

        for filter in ["*", &inner, "[app.so]"] {
            assert_eq!(scene.folded(&["--symbol", filter]), folded);
        }
        let frames = &scene.json(&[])[0]["user"];
        assert_eq!(frames[0]["symbol"], json!(null));
        assert_eq!(frames[0]["function"], json!(inner));
        assert_eq!(frames[2].get("function"), None);
        for format in ["text", "svg", "firefox", "pprof"] {
            let mut report = scene.try_report(&["--format", format]).unwrap();
            if format == "pprof" {
                let packed = std::mem::take(&mut report);
                (flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut report)).unwrap();
            }
            let report = String::from_utf8_lossy(&report);
            assert!(
                report.contains(&inner) && report.contains(&middle),
                "{format}"
            );
        }
    }
}

/// A dynamic loader starts like this, and is in every stack of a program that has not reached `main`.
#[test]
fn so_has_the_code_at_the_entry_point_without_unwind_tables() {
    let entry = r#"asm(".text; .globl begin; .hidden begin; .type begin, %function; begin: .rept 16; nop; .endr; .size begin, .-begin");"#;
    let mut scene = Scene::new();
    let source = format!("{entry}\n{SOURCE}");
    let app = strip(
        &scene,
        Program::compile(scene.path("app.so"), &source, &["-Wl,-e,begin"]),
    );
    scene.map(&app, PID, 0);
    let [begin, inner] = ["begin", "inner"].map(|it| app.start(it));
    scene.add(&Sample::at(1, vec![inner, begin + 12]));
    scene.finish(2);
    let [begin, inner] = [begin - BASE, inner - BASE];
    assert_eq!(
        scene.folded(&[]),
        format!("app;app.so+{begin:#x};app.so+{inner:#x} 1\n")
    );
}

#[test]
fn a_copy_with_symbols_still_gives_its_names() {
    let mut scene = Scene::new();
    let app = Program::compile(scene.path("app.so"), SOURCE, &[]);
    app.split(&scene.path("hidden/app.debug"));
    scene.map(&app, PID, 0);
    scene.add(&Sample::at(1, app.stack(&["inner"])));
    scene.finish(2);
    let folder = scene.path("hidden");
    let folded = scene.folded(&["--debug-dir", folder.to_str().unwrap()]);
    assert_eq!(folded, "app;inner 1\n");
}

#[test]
fn each_library_of_an_archive_has_its_own_names() {
    const SECOND: u64 = 1 << 30;
    let mut scene = Scene::new();
    let libraries = [
        Program::with_functions(scene.path("first.so"), &["first"], &[]),
        stripped(&scene, &[]),
    ];
    let mut archive = b"PK\x03\x04".to_vec();
    let offsets = libraries.each_ref().map(|library| {
        let offset = archive.len().next_multiple_of(1 << 16);
        archive.resize(offset, 0);
        archive.extend(fs::read(&library.path).unwrap());
        fs::remove_file(&library.path).unwrap();
        offset as u64
    });
    let (path, [first, second]) = (scene.path("app.zip"), libraries);
    fs::write(&path, archive).unwrap();
    scene.map(&first.inside(path.clone(), offsets[0], 0), PID, 0);
    scene.map(&second.inside(path.clone(), offsets[1], SECOND), PID, 0);
    let stack = second.stack(&["inner", "outer"]);
    let stack = vec![
        stack[0] + SECOND,
        stack[1] + SECOND,
        first.start("first") + 4,
    ];
    scene.add(&Sample::at(1, stack));

    // This linker makes a library's first addresses equal to their offsets.
    let inner = offsets[1] + second.start("inner") - BASE;
    let folded = format!("app;first;outer;app.zip+{inner:#x} 1\n");
    assert_eq!(scene.folded(&[]), folded);
    fs::remove_file(path).unwrap();
    scene.finish(2);
    assert_eq!(scene.folded(&[]), folded);
}
