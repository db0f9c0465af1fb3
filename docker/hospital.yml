# One real hospital. See docs/deploy.md.
#
#   KIT=/path/to/kit STUDY=/path/to/study.toml DATA=/path/to/export.csv STATE=/path/to/state \
#     OWNER=$(id -u):$(id -g) docker compose -f docker/hospital.yml up --build
name: fedcohort-hospital

services:
  hospital:
    build: { context: .., dockerfile: docker/Dockerfile }
    image: fedcohort
    # The export keeps its own path under /data, because its suffix says how to read it.
    command: client --kit /kit --study /study/study.toml --data "/data/${DATA}" --state /state --once ${OPTIONS:-}
    # The user who owns the kit, since only they can read its key.
    user: ${OWNER:?set OWNER to the user and group that own the kit, such as 1000:1000}
    environment: [https_proxy, no_proxy]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - { type: bind, source: "${KIT:?set KIT to the kit folder}", target: /kit, read_only: true }
      - { type: bind, source: "${STUDY:?set STUDY to the study file}", target: /study/study.toml, read_only: true }
      - { type: bind, source: "${DATA:?set DATA to the export}", target: "/data/${DATA}", read_only: true }
      - { type: bind, source: "${STATE:?set STATE to a folder for the audit log}", target: /state }
