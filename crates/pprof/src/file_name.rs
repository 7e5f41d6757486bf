//! The names of the agent's files, such as `20270101T030005.000Z-cpu.pb.gz`.

use std::fmt;
use std::fs;
use std::io;
use std::path::Path;

use jiff::tz::Offset;
use jiff::Timestamp;

const TIME: &str = "%Y%m%dT%H%M%S%.3fZ";
const ENDING: &str = ".pb.gz";

/// What the weights of one of the agent's profiles measure, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Measure {
    Cpu,
    OffCpu,
}

impl Measure {
    pub const ALL: [Measure; 2] = [Measure::Cpu, Measure::OffCpu];

    /// Returns its type, as Pyroscope knows it.
    pub fn name(self) -> &'static str {
        match self {
            Measure::Cpu => "cpu",
            Measure::OffCpu => "off_cpu",
        }
    }
}

/// They sort by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileName {
    /// The middle of its interval, in milliseconds since 1970.
    pub time: i64,
    pub measure: Measure,
    /// An interval may be cut into several files.
    pub part: u16,
}

impl FileName {
    pub fn of(profile: &crate::Profile, measure: Measure, part: u16) -> FileName {
        FileName {
            time: (profile.start.saturating_add(profile.length / 2) / 1_000_000) as i64,
            measure,
            part,
        }
    }

    fn parse(name: &str) -> Option<FileName> {
        let mut words = name.strip_suffix(ENDING)?.split('-');
        let time = jiff::civil::DateTime::strptime(TIME, words.next()?).ok()?;
        let measure = words.next()?;
        let parsed = FileName {
            time: Offset::UTC.to_timestamp(time).ok()?.as_millisecond(),
            measure: Measure::ALL.into_iter().find(|it| it.name() == measure)?,
            part: words.next().map_or(Some(0), |part| part.parse().ok())?,
        };
        (parsed.to_string() == name).then_some(parsed)
    }

    /// Lists the agent's files in a folder, in no order.
    pub fn list(folder: &Path) -> io::Result<Vec<FileName>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_str().and_then(FileName::parse);
            // Opening a pipe would wait for ever.
            names.extend(name.filter(|_| entry.path().is_file()));
        }
        Ok(names)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let time = Timestamp::from_millisecond(self.time).unwrap_or(Timestamp::MAX);
        write!(out, "{}-{}", time.strftime(TIME), self.measure.name())?;
        match self.part {
            0 => write!(out, "{ENDING}"),
            part => write!(out, "-{part}{ENDING}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{FileName, Measure};

    #[test]
    fn only_the_agents_own_names_are_taken() {
        let name = FileName {
            time: 1_798_772_405_007,
            measure: Measure::OffCpu,
            part: 2,
        };
        assert_eq!(name.to_string(), "20270101T030005.007Z-off_cpu-2.pb.gz");
        assert_eq!(FileName::parse(&name.to_string()), Some(name));
        for other in [
            "cpu.pb.gz",
            "20270101T030005.007Z-cpu-0.pb.gz",
            "20270101T030005.007Z-cpu.pb.gz.bak",
            "20270101T030005.007Z-cpu-1-copy.pb.gz",
        ] {
            assert_eq!(FileName::parse(other), None, "{other}");
        }
    }
}
