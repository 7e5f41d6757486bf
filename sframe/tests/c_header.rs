// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The C compiler must find the same numbers in `include/sframe_unwind.h` as Rust does in `abi`.

use std::io::Write;
use std::mem::{offset_of, size_of_val};
use std::process::{Command, Stdio};

use sframe_unwind::abi::{
    self, Blob, Config, Event, Fetch, FieldHead, Object, Recipe, ScriptEntry, Status, Watch,
};
use sframe_unwind::stack::{End, Source, Sources};

/// A C expression, and the value that it must have.
type Fact = (String, u64);

macro_rules! constants {
    ($prefix:literal, $owner:ident: $($name:ident)*) => {
        vec![$((format!("SFRAME_{}{}", $prefix, stringify!($name)), $owner::$name as u64)),*]
    };
}

macro_rules! layout {
    ($name:ident: $($field:ident)*) => {{
        // Without `..`, a field that is added in Rust has to be added here.
        let abi::$name { $($field),* } = Default::default();
        let c = format!("struct sframe_{}", stringify!($name).to_lowercase());
        vec![
            (format!("sizeof({c})"), size_of::<abi::$name>() as u64),
            $((format!("offsetof({c}, {})", stringify!($field)), offset_of!(abi::$name, $field) as u64),
            (format!("sizeof((({c} *)0)->{})", stringify!($field)), size_of_val(&$field) as u64)),*
        ]
    }};
}

fn facts() -> Vec<Fact> {
    let named = |kind, name: &str, value| (format!("SFRAME_{kind}_{}", name.to_uppercase()), value);
    let ends = End::ALL
        .iter()
        .map(|&end| named("END", end.name(), end as u64));
    let sources = (0..).map_while(Source::from_u8);
    let sources =
        sources.map(|source| named("SOURCE", source.name().unwrap_or("none"), source as u64));
    let sets = [
        ("sframe", Sources::SFRAME),
        ("eh_frame", Sources::EH_FRAME),
        ("fp", Sources::FP),
        ("go", Sources::GO),
        ("all", Sources::ALL),
    ];
    [
        ends.chain(sources).collect(),
        sets.map(|(name, set)| named("SOURCES", name, set.bits().into()))
            .into(),
        constants!("ABI_", abi: VERSION),
        constants!("", abi: DEFAULT_DEPTH MAX_DEPTH MAX_FREQUENCY MAX_FETCHES MAX_RECORD
            MIN_BUFFER MAX_BUFFER
            GET_VERSION START ADD_EVENT STOP GET_COUNTERS GET_STATUS GET_OBJECT GET_STACK
            SAMPLE_BLOCKED ADD_PROBE REGISTER_CODE UNREGISTER_CODE SETTLE GET_RUNTIME OPEN_MAPPED
            RELEASE_MAPPED GET_SHARED IS_SHARED ADD_RECIPE GET_SCRIPT_STACK MAX_RECIPES
            MAX_SCRIPT_READS MAX_SCRIPT_BYTES ADD_WATCH ADD_WAKERS GET_RETIMED SAMPLE_WAITING
            GET_SYMBOL),
        constants!("CONFIG_", Config: HOLD_FILES),
        constants!("EVENT_", Event: FREQUENCY INHERIT ENABLE_ON_EXEC EXCLUDE_USER EXCLUDE_KERNEL
            EXCLUDE_KERNEL_FRAMES EXCLUDE_IDLE EXCLUDE_RECORDER EXCLUDE_CHILDREN NOTE_FUTEX
            NOTE_CGROUP),
        constants!("FETCH_", Fetch: PC VALUE STRING MAX_STRING UNREADABLE),
        constants!("FIELD_", FieldHead: VALUE UNREADABLE SCRIPT SUBJECT FUTEX WAKEE CALL RETURN FREED CGROUP),
        constants!("WATCH_", Watch: HIT CALL EXIT ALLOCATE ALLOCATED FREE EVERYWHERE TRAP_RETURN
            OUTERMOST NONE),
        layout!(Watch: probe mark_id semaphore period role flags size count freed place),
        layout!(Wakers: id of),
        constants!("BLOB_", Blob: OF_CODE OPTIONAL),
        constants!("RECIPE_", Recipe: RELATIVE),
        constants!("ENTRY_", ScriptEntry: FRAME ANCHOR LOOP NOWHERE),
        layout!(Shared: inodes),
        layout!(Symbol: address text size),
        layout!(Retimed: fd reserved time),
        layout!(Waiting: blocked period),
        layout!(Load: offset shift mask),
        layout!(Path: loads),
        layout!(Blob: object length unit selector form start stride limit flags),
        layout!(Recipe: fd dialect salt text loops root threads next_thread thread_key key_distance
            first_group next_group top next kind markers group_ends subject has_code position origin
            index first_element check facts blobs flags),
        layout!(ScriptStack: stack fields size),
        layout!(ScriptHead: dialect end unnamed),
        layout!(ScriptEntry: key position holder kind role),
        layout!(SubjectHead: key facts),
        layout!(BlobHead: length is_cut form),
        layout!(FieldHead: length tag),
        constants!("OBJECT_", Object: EXEC MMAP WALK),
        constants!("STATUS_", Status: DROP_IN_UNAVAILABLE DROP_IN_OFF DROP_IN_ON),
        layout!(Code: table table_size text text_size),
        layout!(Stack: tid sources depth end addresses frame_sources),
        layout!(Config: sources depth buffer_size flags),
        layout!(Event: id kind flags config period tid cpu breakpoint_address breakpoint_length
            breakpoint_type cgroup),
        layout!(Blocked: id tid flags),
        layout!(Runtime: id nanoseconds),
        layout!(Mapped: time address pid reserved),
        layout!(Fetch: base pointers size reserved offsets),
        layout!(Probe: id offset fd fetch_count fetches),
        layout!(Counters: samples lost deferred walks throttled ends),
        layout!(Status: files tables rows bytes byte_limit builds evictions refused_files
            damaged_functions overruled_functions recordings pending code_ranges drop_in
            drop_in_stacks drop_in_misses failed_builds refused_requests counters),
        layout!(Object: tid registered address load_bias sframe rows bytes sframe_functions
            eh_frame_functions damaged_functions overruled_functions),
    ]
    .concat()
}

/// Returns what the C compiler holds against the facts.
fn objections(facts: &[Fact]) -> Option<String> {
    let mut source = String::from("#include <stddef.h>\n#include <sframe_unwind.h>\n");
    for (expression, value) in facts {
        source += &format!("_Static_assert(({expression}) == {value}ULL, \"{expression}\");\n");
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-Wall", "-Werror", "-xc", "-", "-I"])
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../include"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cannot run cc");
    let mut input = compiler.stdin.take().unwrap();
    input.write_all(source.as_bytes()).unwrap();
    drop(input);
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn c_header_agrees_with_rust() {
    assert_eq!(objections(&facts()), None);
    let wrong = objections(&[("sizeof(struct sframe_code)".into(), 1)]);
    assert!(wrong.is_some_and(|text| text.contains("sframe_code")));
}
