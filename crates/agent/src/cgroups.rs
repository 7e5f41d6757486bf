//! From the ID of a cgroup to the systemd unit, the container and the pod that its path tells of.
//!
//! The kernel reports each new cgroup, so even one that has gone again is known.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;
use sframe_unwind_common::decode;

const UNIFIED: &str = "/sys/fs/cgroup";
/// Where the version 2 hierarchy is beside those of version 1.
const HYBRID: &str = "/sys/fs/cgroup/unified";
const UNIT_ENDINGS: [&str; 4] = [".service", ".scope", ".socket", ".mount"];
const CONTAINER_ID_DIGITS: usize = 64;
const POD_ID_LENGTHS: [usize; 2] = [36, 32];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub unit: Option<String>,
    pub container: Option<String>,
    pub pod: Option<String>,
}

impl Group {
    fn of(path: &str) -> Group {
        let mut group = Group::default();
        for name in path.split('/') {
            group.pod = pod(name).or(group.pod);
            match container(name) {
                Some(id) => (group.unit, group.container) = (None, Some(id.into())),
                None if UNIT_ENDINGS.iter().any(|it| name.ends_with(it)) => {
                    group.unit = Some(name.into());
                }
                None => {}
            }
        }
        group
    }
}

/// Reads `ID`, `docker-ID.scope`, `SLICE:cri-containerd:ID`, `lxc.payload.NAME` and their kind.
fn container(name: &str) -> Option<&str> {
    let id = name.trim_end_matches(".scope").rsplit(['-', ':']).next()?;
    let is_id = id.len() == CONTAINER_ID_DIGITS && id.bytes().all(|it| it.is_ascii_hexdigit());
    // conmon watches a container from outside.
    (is_id && !name.contains("conmon-")).then_some(id).or(name
        .strip_prefix("lxc.payload.")
        .filter(|it| !it.is_empty()))
}

/// Reads `podUID` and `kubepods-CLASS-podUID.slice`, in which systemd has `_` for `-`.
fn pod(name: &str) -> Option<String> {
    let (before, uid) = name.split(".slice").next()?.rsplit_once("pod")?;
    let is_uid = uid
        .chars()
        .all(|it| it.is_ascii_hexdigit() || "-_".contains(it));
    (is_uid && POD_ID_LENGTHS.contains(&uid.len()) && (before.is_empty() || before.ends_with('-')))
        .then(|| uid.replace('_', "-"))
}

pub struct Cgroups {
    root: Option<PathBuf>,
    /// Each with the number of the last scan that it was there for.
    groups: FxHashMap<u64, (Group, u64)>,
    scans: u64,
    /// How many the last scan has found.
    found: usize,
    has_scanned: bool,
}

impl Cgroups {
    pub fn of_machine() -> Cgroups {
        let is_root = |path: &&str| Path::new(path).join("cgroup.controllers").exists();
        let mut cgroups = Cgroups {
            root: [UNIFIED, HYBRID].into_iter().find(is_root).map(Into::into),
            groups: FxHashMap::default(),
            scans: 0,
            found: 0,
            has_scanned: false,
        };
        cgroups.scan();
        cgroups.has_scanned = false;
        cgroups
    }

    /// Takes the kernel's report of a new one. Beside version 1, those are about another hierarchy.
    pub fn learn(&mut self, id: u64, path: &[u8]) {
        if self.root.as_deref() == Some(UNIFIED.as_ref()) {
            (self.groups).insert(id, (Group::of(&decode(path)), self.scans));
        }
    }

    pub fn find(&mut self, id: u64) -> Option<&Group> {
        if !self.groups.contains_key(&id) {
            self.scan();
        }
        // One that is out of sight must not cause a scan in each interval.
        let (group, seen) = self.groups.entry(id).or_default();
        *seen = self.scans;
        Some(group)
    }

    /// Forgets those that two scans have missed, by when all their samples have been labelled.
    pub fn end_interval(&mut self) {
        if self.groups.len() > 2 * self.found + 64 {
            self.scan();
            self.groups.retain(|_, (_, seen)| *seen + 2 > self.scans);
        }
        self.has_scanned = false;
    }

    /// It does so at most once in an interval.
    fn scan(&mut self) {
        if std::mem::replace(&mut self.has_scanned, true) {
            return;
        }
        (self.scans, self.found) = (self.scans + 1, 0);
        let with_id = |root: &PathBuf| Some((root.clone(), fs::metadata(root).ok()?.ino()));
        let mut pending = Vec::from_iter(self.root.as_ref().and_then(with_id));
        while let Some((folder, id)) = pending.pop() {
            self.found += 1;
            let group = Group::of(&folder.to_string_lossy());
            self.groups.insert(id, (group, self.scans));
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let folders = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(folders.map(|it| (it.path(), it.ino())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Group;

    #[test]
    fn paths_of_systemd_docker_podman_lxc_and_kubernetes() {
        let (id, uid) = (
            "0123456789abcdef".repeat(4),
            "8f0e1c2d-3b4a-4c5d-9e6f-7a8b9c0d1e2f",
        );
        for (path, expected) in [
            ("/", ["", "", ""]),
            ("/system.slice/nginx.service", ["nginx.service", "", ""]),
            ("/system.slice/a.service/udev", ["a.service", "", ""]),
            (
                "/user.slice/user@1000.service/app.slice/b.scope",
                ["b.scope", "", ""],
            ),
            ("/system.slice/docker-ID.scope", ["", "ID", ""]),
            ("/docker/ID/init.scope", ["init.scope", "ID", ""]),
            (
                "/user.slice/user@1.service/libpod-ID.scope/container",
                ["", "ID", ""],
            ),
            (
                "/machine.slice/libpod-conmon-ID.scope",
                ["libpod-conmon-ID.scope", "", ""],
            ),
            ("/lxc.payload.web", ["", "web", ""]),
            ("/kubepods/burstable/podUUU/ID", ["", "ID", "UUU"]),
            (
                "/kubepods.slice/kubepods-podU_U.slice/crio-ID.scope",
                ["", "ID", "UUU"],
            ),
            (
                "/containerd.service/kubepods-podU_U.slice:cri-containerd:ID",
                ["", "ID", "UUU"],
            ),
        ] {
            let fill = |text: &str| {
                let text = text.replace("ID", &id).replace("UUU", uid);
                text.replace("U_U", &uid.replace('-', "_"))
            };
            let Group {
                unit,
                container,
                pod,
            } = Group::of(&fill(path));
            let found = [unit, container, pod].map(Option::unwrap_or_default);
            assert_eq!(found, expected.map(fill), "{path}");
        }
    }
}
