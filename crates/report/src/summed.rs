//! What a report needs for the agent's folder: the flags that choose from it, and the frames of its spots.

use std::ops::Range;
use std::path::Path;

use anyhow::{bail, ensure, Result};
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ToSpan, Zoned};
use sframe_unwind_common::{parse, printable};
use sframe_unwind_pprof::{self as pprof, Naming};
use sframe_unwind_recording::{Choice, Placed};
use sframe_unwind_script::Shown;
use sframe_unwind_symbols::{Function, Scope};

use crate::frame::{Frame, Kind};
use crate::options::{Format, Options, Pattern, View};

// A doc comment would become the command's description.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "A folder of the agent's")]
pub(super) struct Part {
    /// Begin at this local time, such as 03:00, 'yesterday 23:30' or 2027-01-01T03:00, or so long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    pub since: Option<Moment>,

    /// End at this time
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    pub until: Option<Moment>,

    /// Keep only samples with this label, such as unit=nginx.service; `*` matches any text. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, Pattern)>,
}

#[derive(Clone, Debug)]
pub(super) enum Moment {
    At(Timestamp),
    /// A time of day, whose day is yet to be chosen.
    Daily(Time),
}

fn label(text: &str) -> Result<(String, Pattern), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    Ok((key.into(), Pattern::new(value)))
}

pub(super) fn moment(text: &str) -> Result<Moment, &'static str> {
    moment_at(text, &Zoned::now())
        .ok_or("give a time such as 03:00, 'yesterday 23:30', '2027-01-01 03:00', 2h or now")
}

fn moment_at(text: &str, now: &Zoned) -> Option<Moment> {
    let text = text.trim();
    let local = |time: DateTime| Some(time.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    // jiff would take a bare number for an hour, and wants two digits for one.
    let of_day = |text: &str| {
        format!(
            "{}{text}",
            "0".repeat(2_usize.checked_sub(text.find(':')?)?)
        )
        .parse::<Time>()
        .ok()
    };
    let (word, rest) = text.split_once(' ').unwrap_or((text, "00:00"));
    let on = |day: jiff::civil::Date| local(day.to_datetime(of_day(rest.trim())?));
    let ago = text.trim_start_matches('-').trim_end_matches(" ago");
    Some(Moment::At(match &*word.to_lowercase() {
        "now" if word == text => now.timestamp(),
        "today" => on(now.date())?,
        "yesterday" => on(now.date().yesterday().ok()?)?,
        _ if ago.ends_with(char::is_alphabetic) && parse::time(ago).is_some() => {
            now.timestamp().checked_sub(parse::time(ago)?).ok()?
        }
        _ => match (text.parse(), text.parse()) {
            (Ok(exact), _) => exact,
            (_, Ok(time)) => local(time)?,
            _ => return of_day(text).map(Moment::Daily),
        },
    }))
}

impl Moment {
    /// Returns it in milliseconds since 1970. A time of day is the last before `near`, or with a `step` of 1 the next.
    pub fn resolve(&self, near: &Zoned, step: i8) -> Result<i64> {
        let time = match *self {
            Moment::At(time) => return Ok(time.as_millisecond()),
            Moment::Daily(time) => near.with().time(time).build()?,
        };
        let days = if (time > *near) == (step < 0) {
            step
        } else {
            0
        };
        Ok(time.checked_add(days.days())?.timestamp().as_millisecond())
    }
}

impl Part {
    fn is_given(&self) -> bool {
        self.since.is_some() || self.until.is_some() || !self.label.is_empty()
    }

    /// Returns the milliseconds since 1970 that were asked for.
    pub fn times(&self, now: &Zoned) -> Result<Range<i64>> {
        let since = (self.since.as_ref().map(|it| it.resolve(now, -1))).transpose()?;
        let until = self.until.as_ref().map(|until| match since {
            Some(since) => {
                let since = Timestamp::from_millisecond(since)?;
                until.resolve(&since.to_zoned(now.time_zone().clone()), 1)
            }
            None => until.resolve(now, -1),
        });
        let times = since.unwrap_or(i64::MIN)..until.transpose()?.unwrap_or(i64::MAX);
        ensure!(!times.is_empty(), "--until must come after --since");
        Ok(times)
    }

    /// Returns what to take of the input at `path`, if that is a folder.
    pub fn choice(
        &self,
        path: &Path,
        times: Range<i64>,
        options: &Options,
    ) -> Result<Option<Choice>> {
        let name = printable(&path.to_string_lossy()).into_owned();
        if !path.is_dir() {
            ensure!(
                !self.is_given(),
                "--since, --until and --label are for a folder of `sframe agent`, and {name} is none; a recording takes --time"
            );
            return Ok(None);
        }
        let lacks = match options.format {
            Format::Json | Format::Firefox | Format::Perf => {
                "single samples; choose text, svg, folded or pprof"
            }
            _ if options.view == View::Waits => {
                "single waits; see their sums with `--event off-cpu`"
            }
            _ if !options.cpu.is_empty() => "the CPUs of its samples; leave out --cpu",
            _ if options.inline
                || !options.debug_dir.is_empty()
                || options.frames != Shown::Script =>
            {
                "addresses to name anew; leave out --inline, --debug-dir and --frames"
            }
            _ => "",
        };
        if !lacks.is_empty() {
            bail!("{name} holds sums of named stacks, and lacks {lacks}");
        }
        let wanted = self.label.clone();
        let accepts = move |labels: &[(String, String)]| {
            let has = |(key, pattern): &(String, Pattern)| {
                (labels.iter()).any(|label| label.0 == *key && pattern.matches(&label.1))
            };
            // Several values for one key are alternatives.
            (wanted.iter()).all(|one| wanted.iter().filter(|it| it.0 == one.0).any(has))
        };
        Ok(Some(Choice {
            times,
            accepts: Box::new(accepts),
        }))
    }
}

pub(super) fn frame(Placed { spot, place }: &Placed, options: &Options) -> Frame {
    let line = &spot.lines[spot.lines.len() - 1];
    let source_file = Some(line.source_file.clone()).filter(|it| !it.is_empty());
    let file = spot.file.as_ref().map(|file| file.name.clone());
    let is_module = |name: &String| spot.kind == pprof::Kind::Kernel && name != "[kernel]";
    Frame {
        place: *place,
        kind: match spot.kind {
            pprof::Kind::User => Kind::User,
            pprof::Kind::Kernel => Kind::Kernel,
            pprof::Kind::Guessed => Kind::Guessed,
            pprof::Kind::Script => Kind::Script,
            pprof::Kind::Gap | pprof::Kind::Root => Kind::CutOff,
        },
        module: file.clone().filter(is_module),
        file: file.or(source_file.clone()),
        function: match spot.naming {
            Naming::Address => Function::Nameless(line.function.clone()),
            _ => Function::Unknown,
        },
        own: Scope {
            function: (spot.naming == Naming::Symbol).then(|| line.function.clone()),
            source_file: source_file.filter(|_| options.lines),
            line: Some(line.number).filter(|&number| options.lines && number != 0),
        },
        inlined: Vec::new(),
        skipped: None,
        wanted: false,
        unwanted: false,
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;
    use jiff::Timestamp;

    use super::{moment_at, Part};

    #[test]
    fn times_are_local_and_lie_in_the_past() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        // The clocks went forward in the night before.
        let now: Timestamp = "2027-03-28T09:00Z".parse().unwrap();
        let now = now.to_zoned(zone);
        for (since, until, expected) in [
            ("3:00", "03:10", ["28T01:00", "28T01:10"]),
            ("23:50", "0:10", ["27T22:50", "27T23:10"]),
            ("10:30", "12:00", ["28T08:30", "28T10:00"]),
            ("Yesterday 03:00", "today", ["27T02:00", "27T23:00"]),
            ("2h", "now", ["28T07:00", "28T09:00"]),
            ("-90min", "1 hour ago", ["28T07:30", "28T08:00"]),
            ("2027-03-01", "2027-03-02 03:00", ["00T23:00", "02T02:00"]),
            (
                "2027-03-02T03:00Z",
                "2027-03-02T03:00-02:00",
                ["02T03:00", "02T05:00"],
            ),
        ] {
            let part = Part {
                since: Some(moment_at(since, &now).expect(since)),
                until: Some(moment_at(until, &now).expect(until)),
                ..Part::default()
            };
            let [start, end] = expected.map(|time| {
                let time = format!("2027-03-{time}Z").replace("03-00T", "02-28T");
                time.parse::<Timestamp>().unwrap().as_millisecond()
            });
            assert_eq!(part.times(&now).unwrap(), start..end, "{since}");
        }
        for bad in [
            "",
            "3",
            "25:00",
            "yesterday noon",
            "now 3:00",
            "2027-13-01",
            "é:",
        ] {
            assert!(moment_at(bad, &now).is_none(), "{bad}");
        }
    }
}
