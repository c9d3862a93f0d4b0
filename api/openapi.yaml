# Made from the routes and types by: go test ./internal/api/wire -run OpenAPI -update
openapi: 3.1.0
info:
  description: 'The daemon''s API. docs/api.md explains streams: x-stream gives a stream''s first and last frame, and x-frames the JSON in the others.'
  license:
    identifier: Apache-2.0
    name: Apache-2.0
  title: kosa8
  version: "1"
security:
  - {}
  - token: []
paths:
  /metrics:
    get:
      operationId: metrics
      responses:
        "200":
          content:
            text/plain:
              schema:
                type: string
          description: The metrics
      summary: Report Prometheus metrics
  /v1/activity:
    get:
      operationId: getActivity
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Activity'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the sandboxes with their memory and CPU time
  /v1/check:
    get:
      operationId: check
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Fail unless the daemon's host can run Linux guests
  /v1/images:
    get:
      operationId: listImages
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Image'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the stored images
  /v1/images/build:
    post:
      operationId: buildImage
      parameters:
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Build a Dockerfile; the input is a tar archive of its context, and the output is the builder's
      x-stream:
        request:
          $ref: '#/components/schemas/BuildOptions'
        result:
          $ref: '#/components/schemas/Image'
  /v1/images/import:
    post:
      operationId: importImage
      parameters:
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Convert the input, an image from the client's files
      x-stream:
        request:
          $ref: '#/components/schemas/RefRequest'
        result:
          $ref: '#/components/schemas/Image'
  /v1/images/pull:
    post:
      operationId: pullImage
      parameters:
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RegistryRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Image'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Download and convert an image
      x-stream:
        request:
          $ref: '#/components/schemas/RegistryRequest'
        result:
          $ref: '#/components/schemas/Image'
  /v1/images/remove:
    post:
      operationId: removeImage
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RefRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Drop an image's name, and the image with its last name
  /v1/jobs:
    get:
      operationId: listJobs
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Job'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the explores and detached commands without their results, oldest first
  /v1/jobs/{name}:
    delete:
      operationId: removeJob
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Delete a job that has ended
    get:
      operationId: getJob
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe a job as it is now
  /v1/jobs/{name}/attend:
    post:
      operationId: attendJob
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/AttendRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Keep a delegated job alive, and answer once no more branches are wanted
  /v1/jobs/{name}/cancel:
    post:
      operationId: cancelJob
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/BranchRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Kill a job's commands, or one branch's, and answer once their outcomes and patches are kept
  /v1/jobs/{name}/conclude:
    post:
      operationId: concludeJob
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/Ending'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Keep and promote what was delivered, and end a delegated job
  /v1/jobs/{name}/deliver:
    post:
      operationId: deliverBranch
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Make a sandbox of a delegated branch; the input is its difference from the job's snapshot
      x-stream:
        request:
          $ref: '#/components/schemas/IndexRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/jobs/{name}/keep:
    post:
      operationId: keepBranch
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/BranchRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Have a running explore keep a branch, whoever wins
  /v1/jobs/{name}/logs:
    post:
      operationId: jobLogs
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send the output of a detached command or a branch
      x-stream:
        request:
          $ref: '#/components/schemas/JobLogOptions'
        result:
          $ref: '#/components/schemas/None'
  /v1/jobs/{name}/origin:
    post:
      operationId: exportOrigin
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a delegated job's snapshot, whole or as a difference
      x-stream:
        request:
          $ref: '#/components/schemas/SinceRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/jobs/{name}/patch:
    post:
      operationId: jobPatch
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a branch's changes as a patch for git apply
      x-stream:
        request:
          $ref: '#/components/schemas/BranchRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/jobs/{name}/report:
    post:
      operationId: reportBranch
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Give a delegated branch its outcome; the inputs are its stdout, stderr and patch
      x-stream:
        request:
          $ref: '#/components/schemas/Report'
        result:
          $ref: '#/components/schemas/None'
  /v1/jobs/{name}/settle:
    post:
      operationId: settleJob
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/Ending'
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  type: integer
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: End the delegated branches that have no outcome, and list those to deliver
  /v1/jobs/{name}/started:
    post:
      operationId: startBranches
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/Started'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Show branches of a delegated job as running
  /v1/jobs/{name}/wait:
    post:
      operationId: waitJob
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe a job once it has ended
  /v1/prune:
    post:
      operationId: prune
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/PruneOptions'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/PruneResult'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Remove what is unused
  /v1/sandboxes:
    get:
      operationId: listSandboxes
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Info'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the sandboxes, oldest first
    post:
      operationId: createSandbox
      parameters:
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CreateRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Create a sandbox; the input is one tar archive for each entry of copy
      x-stream:
        request:
          $ref: '#/components/schemas/CreateRequest'
        result:
          $ref: '#/components/schemas/Info'
  /v1/sandboxes/{name}:
    delete:
      operationId: removeSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Delete a sandbox with its disk and checkpoints
    get:
      operationId: getSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe a sandbox briefly
  /v1/sandboxes/{name}/changes:
    post:
      operationId: exportChanges
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send those changes in the form that Go's sandbox.ApplyChanges reads
      x-stream:
        request:
          $ref: '#/components/schemas/DiffOptions'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/checkpoints:
    get:
      operationId: listCheckpoints
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Checkpoint'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List a sandbox's checkpoints, oldest first
    post:
      operationId: checkpoint
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CheckpointOptions'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Checkpoint'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Record a sandbox as it is now
  /v1/sandboxes/{name}/compare:
    post:
      operationId: compare
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CompareRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Comparison'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Count the lines of those changes, or of the differences from another sandbox, and give their digest
      x-stream:
        request:
          $ref: '#/components/schemas/CompareRequest'
        result:
          $ref: '#/components/schemas/Comparison'
  /v1/sandboxes/{name}/containers:
    get:
      operationId: listContainers
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Container'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List a sandbox's containers
  /v1/sandboxes/{name}/delegate:
    post:
      operationId: delegateExplore
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/DelegateRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Delegation'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Begin an explore whose branches the client runs elsewhere, and take its snapshot
      x-stream:
        request:
          $ref: '#/components/schemas/DelegateRequest'
        result:
          $ref: '#/components/schemas/Delegation'
  /v1/sandboxes/{name}/details:
    get:
      operationId: inspectSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Details'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe a sandbox in full
  /v1/sandboxes/{name}/diff:
    post:
      operationId: diff
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/DiffOptions'
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Change'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the changes to the copied folder
  /v1/sandboxes/{name}/download:
    post:
      operationId: download
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a tar archive of a file or folder
      x-stream:
        request:
          $ref: '#/components/schemas/PathRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/exec:
    post:
      operationId: exec
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExecRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ExecResult'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Run a command, in a new container if image is given
      x-stream:
        request:
          $ref: '#/components/schemas/ExecRequest'
        result:
          $ref: '#/components/schemas/ExecResult'
  /v1/sandboxes/{name}/explore:
    post:
      operationId: explore
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExploreRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ExploreResult'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Try each candidate in a fork, and keep the best
      x-stream:
        request:
          $ref: '#/components/schemas/ExploreRequest'
        result:
          $ref: '#/components/schemas/ExploreResult'
  /v1/sandboxes/{name}/fork:
    post:
      operationId: fork
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ForkRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ForkResult'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Make running copies of a sandbox
  /v1/sandboxes/{name}/handover:
    post:
      operationId: handOver
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send files with what a folder last had of them; the inputs are the wanted files, and if they were applied
      x-stream:
        request:
          $ref: '#/components/schemas/HandoverRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/jobs:
    post:
      operationId: startExplore
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ExploreRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Job'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Start an explore that needs no caller, and answer once its branches are forked
      x-stream:
        request:
          $ref: '#/components/schemas/ExploreRequest'
        result:
          $ref: '#/components/schemas/Job'
  /v1/sandboxes/{name}/kill:
    post:
      operationId: killContainer
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/KillRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Signal a container's main process
  /v1/sandboxes/{name}/logs:
    post:
      operationId: containerLogs
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a detached container's output
      x-stream:
        request:
          $ref: '#/components/schemas/LogsRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/origin:
    post:
      operationId: getOrigin
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/OriginRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Origin'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Say where the copied folder came from
  /v1/sandboxes/{name}/patch:
    post:
      operationId: patch
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send those changes as a patch for git apply
      x-stream:
        request:
          $ref: '#/components/schemas/DiffOptions'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/pause:
    post:
      operationId: pauseSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Stop a sandbox's CPUs
  /v1/sandboxes/{name}/ports:
    post:
      operationId: publishPort
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/Port'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Port'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Open a loopback port on the daemon's host that leads into the guest
  /v1/sandboxes/{name}/read:
    post:
      operationId: readFile
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a file's contents
      x-stream:
        request:
          $ref: '#/components/schemas/PathRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/rename:
    post:
      operationId: renameSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/NameRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Change a sandbox's name
  /v1/sandboxes/{name}/resume:
    post:
      operationId: resumeSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Undo a pause
  /v1/sandboxes/{name}/rewind:
    post:
      operationId: rewind
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RewindRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Checkpoint'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Put a sandbox back to a checkpoint
  /v1/sandboxes/{name}/snapshot:
    post:
      operationId: createSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/NameRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Store a sandbox as a snapshot
  /v1/sandboxes/{name}/start:
    post:
      operationId: startSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Run a stopped or failed sandbox from its disk
  /v1/sandboxes/{name}/stat:
    post:
      operationId: statFile
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/PathRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/FileInfo'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe a file
  /v1/sandboxes/{name}/stop:
    post:
      operationId: stopSandbox
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: End a sandbox's processes and keep its disk
  /v1/sandboxes/{name}/survey:
    post:
      operationId: survey
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send the list of files that the sandbox has from the client's folder
      x-stream:
        request:
          $ref: '#/components/schemas/SurveyRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/ttl:
    post:
      operationId: setTTL
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/TTLRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Set when a sandbox is removed
  /v1/sandboxes/{name}/update:
    post:
      operationId: update
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: 'Write the input, the client''s changes, to the copied folder: all of them or none'
      x-stream:
        request:
          $ref: '#/components/schemas/UpdateRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/upload:
    post:
      operationId: upload
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Unpack the input, a tar archive, in the guest
      x-stream:
        request:
          $ref: '#/components/schemas/PathRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/sandboxes/{name}/write:
    post:
      operationId: writeFile
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Replace a file with the input, making its parent folders
      x-stream:
        request:
          $ref: '#/components/schemas/WriteRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/secrets:
    get:
      operationId: listSecrets
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Secret'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the secrets, by name
  /v1/secrets/{name}:
    delete:
      operationId: removeSecret
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Withdraw a secret from every sandbox
    post:
      operationId: setSecret
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/SecretRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Secret'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Store a secret, or rotate it
  /v1/snapshots:
    get:
      operationId: listSnapshots
      responses:
        "200":
          content:
            application/json:
              schema:
                items:
                  $ref: '#/components/schemas/Snapshot'
                type: array
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: List the snapshots, oldest first
  /v1/snapshots/{name}:
    delete:
      operationId: removeSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Delete a snapshot
  /v1/snapshots/{name}/export:
    post:
      operationId: exportSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Send a snapshot as one file
      x-stream:
        request:
          $ref: '#/components/schemas/None'
        result:
          $ref: '#/components/schemas/None'
  /v1/snapshots/{name}/import:
    post:
      operationId: importSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: true
          schema:
            const: kosa8-stream
      responses:
        "101":
          description: Frames follow
        default:
          $ref: '#/components/responses/Failure'
      summary: Store the input, an exported snapshot
      x-stream:
        request:
          $ref: '#/components/schemas/None'
        result:
          $ref: '#/components/schemas/Snapshot'
  /v1/snapshots/{name}/pull:
    post:
      operationId: pullSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RegistryRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Snapshot'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Download a snapshot from a registry
      x-stream:
        request:
          $ref: '#/components/schemas/RegistryRequest'
        result:
          $ref: '#/components/schemas/Snapshot'
  /v1/snapshots/{name}/push:
    post:
      operationId: pushSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
        - in: header
          name: Upgrade
          required: false
          schema:
            const: kosa8-stream
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RegistryRequest'
      responses:
        "101":
          description: Frames follow
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Upload a snapshot to a registry
      x-stream:
        request:
          $ref: '#/components/schemas/RegistryRequest'
        result:
          $ref: '#/components/schemas/None'
  /v1/snapshots/{name}/restore:
    post:
      operationId: restoreSnapshot
      parameters:
        - $ref: '#/components/parameters/name'
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RestoreRequest'
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Info'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Make a running sandbox from a snapshot
  /v1/status:
    get:
      operationId: getStatus
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Status'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Describe the daemon
  /v1/stop:
    post:
      operationId: stopDaemon
      responses:
        "200":
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/None'
          description: The result
        default:
          $ref: '#/components/responses/Failure'
      summary: Save every sandbox, answer, and exit
x-frames:
  C:
    $ref: '#/components/schemas/Callback'
  K:
    $ref: '#/components/schemas/Signal'
  L:
    $ref: '#/components/schemas/LogHeader'
  "N":
    $ref: '#/components/schemas/Abandon'
  P:
    $ref: '#/components/schemas/Progress'
  V:
    $ref: '#/components/schemas/ExploreEvent'
  W:
    $ref: '#/components/schemas/TerminalSize'
  X:
    $ref: '#/components/schemas/Failure'
  "Y":
    $ref: '#/components/schemas/Reply'
components:
  parameters:
    name:
      in: path
      name: name
      required: true
      schema:
        type: string
  responses:
    Failure:
      content:
        application/json:
          schema:
            $ref: '#/components/schemas/Failure'
      description: An error
  schemas:
    Abandon:
      description: Abandon withdraws a Callback.
      properties:
        id:
          type: integer
      required:
        - id
      type: object
    Activity:
      description: Activity is what a sandbox uses of the host.
      properties:
        ancestor:
          description: the nearest that exists, once the parent is gone
          type: string
        cpu_baseline:
          type: string
        cpu_ms:
          description: CPUMS is the time that its CPUs have run since it last started or was rewound. It is 0 where that is unknown.
          type: number
        cpus:
          type: integer
        created:
          format: date-time
          type: string
        disk_bytes:
          type: integer
        expires:
          format: date-time
          type: string
        generation:
          description: how many forks, rewinds and restores lie behind it
          type: integer
        id:
          type: string
        image:
          type: string
        ip:
          type: string
        job:
          description: the explore that forked it
          type: string
        label:
          description: of the candidate that it was forked for
          type: string
        memory_bytes:
          type: integer
        name:
          type: string
        parent:
          description: the name of the sandbox it was forked from, while that exists
          type: string
        ports:
          items:
            $ref: '#/components/schemas/Port'
          type: array
        reason:
          description: why it failed, or stopped unasked
          type: string
        state:
          type: string
        usage:
          $ref: '#/components/schemas/Usage'
      required:
        - id
        - name
        - state
        - parent
        - image
        - ip
        - cpus
        - memory_bytes
        - disk_bytes
        - generation
        - created
        - ports
        - usage
        - cpu_ms
      type: object
    AttendRequest:
      description: AttendRequest says how long to attend a job.
      properties:
        to_end:
          description: answer only once it has ended
          type: boolean
      type: object
    BranchRequest:
      description: BranchRequest names a branch of a job.
      properties:
        branch:
          description: a name, label or index from 1
          type: string
      type: object
    BuildOptions:
      description: BuildOptions configure BuildImage. Set either File, or Text and Tar.
      properties:
        args:
          description: KEY=VALUE, for ARG
          items:
            type: string
          type: array
        builder:
          description: Builder is an image with buildah and sh, in any form that Config.Image takes. Registry is for its pull alone.
          type: string
        cpus:
          description: These are the builder's, as in Config.
          type: integer
        dockerfile:
          description: a Dockerfile's contents
          type: string
        egress:
          type: string
        egress_allow:
          items:
            type: string
          type: array
        host_ports:
          items:
            type: integer
          type: array
        memory_bytes:
          type: integer
        name:
          description: for the stored image, which otherwise has only its digest
          type: string
        origin:
          description: Origin names the project, and builds with the same one share a cache. With File it is the context's path.
          type: string
        registry:
          $ref: '#/components/schemas/RegistryOptions'
        target:
          type: string
      type: object
    Callback:
      description: Callback asks the client to run a function on a branch.
      properties:
        branch:
          type: string
        id:
          type: integer
        index:
          description: the candidate's place, from 1
          type: integer
        kind:
          description: candidate or score
          type: string
        outcome:
          $ref: '#/components/schemas/Outcome'
          description: with score
      required:
        - id
        - kind
        - index
        - branch
      type: object
    Candidate:
      description: 'Candidate is one approach to try: a command, or a callback.'
      properties:
        callback:
          description: 'streams only: the client runs it'
          type: boolean
        command:
          description: run with sh -c
          type: string
        edits:
          description: made next, in order; one that does not fit fails the branch
          items:
            $ref: '#/components/schemas/Edit'
          type: array
        env:
          description: KEY=VALUE, for Command and the score command
          items:
            type: string
          type: array
        files:
          description: written to the branch first
          items:
            $ref: '#/components/schemas/File'
          type: array
        label:
          type: string
        timeout_ms:
          type: number
      type: object
    Cause:
      description: Cause says what went wrong.
      properties:
        code:
          type: string
        message:
          type: string
      required:
        - code
        - message
      type: object
    Change:
      description: Change is a file that differs.
      properties:
        change:
          description: added, modified or deleted
          type: string
        ignored:
          description: by git; set only in an Outcome
          type: boolean
        path:
          type: string
      required:
        - path
        - change
      type: object
    Checkpoint:
      description: Checkpoint describes a point that a sandbox can be rewound to.
      properties:
        automatic:
          description: Automatic marks one that a promotion took. Those are counted apart, and never displace a user's.
          type: boolean
        created:
          format: date-time
          type: string
        displaced:
          description: Displaced is the id of the older checkpoint that made way. Only the call that takes this one says.
          type: string
        durable:
          description: it is on disk, and survives a crash
          type: boolean
        error:
          description: why it will never be durable
          type: string
        id:
          type: string
        label:
          type: string
        warning:
          description: as in ForkResult
          type: string
      required:
        - id
        - label
        - created
        - durable
      type: object
    CheckpointOptions:
      description: CheckpointOptions configure Checkpoint.
      properties:
        label:
          type: string
        wait:
          description: return only once it is durable
          type: boolean
      type: object
    Child:
      description: Child is a sandbox that a fork made.
      properties:
        ip:
          type: string
        name:
          type: string
        ports:
          items:
            $ref: '#/components/schemas/Port'
          type: array
      required:
        - name
        - ip
        - ports
      type: object
    CompareRequest:
      description: CompareRequest asks how files differ.
      properties:
        all:
          description: include what .gitignore ignores
          type: boolean
        from:
          description: another sandbox, whose files are the old side
          type: string
        patch:
          description: 'streams only: the output is a patch for git apply'
          type: boolean
        paths:
          description: only these, as after git's --, from the top of the copied folder
          items:
            type: string
          type: array
      type: object
    Comparison:
      description: Comparison is what Compare found.
      properties:
        digest:
          description: of exactly these changes, for ApplyRequest.Expect
          type: string
        files:
          items:
            $ref: '#/components/schemas/FileChange'
          type: array
        lines_added:
          type: integer
        lines_removed:
          type: integer
      required:
        - files
        - lines_added
        - lines_removed
        - digest
      type: object
    Container:
      description: Container describes a container in a sandbox. All of them share /workspace and localhost.
      properties:
        args:
          items:
            type: string
          type: array
        created:
          format: date-time
          type: string
        exit_code:
          type: integer
        id:
          type: string
        image:
          type: string
        state:
          description: running or exited
          type: string
      required:
        - id
        - image
        - state
        - args
        - exit_code
        - created
      type: object
    CopyTarget:
      description: CopyTarget is where one tar archive of the input goes.
      properties:
        guest:
          description: default /workspace
          type: string
        origin:
          description: 'the client''s folder that it was made from: absolute, and without links'
          type: string
      type: object
    CreateRequest:
      description: CreateRequest describes a new sandbox.
      properties:
        copy:
          description: streams only
          items:
            $ref: '#/components/schemas/CopyTarget'
          type: array
        cpu_baseline:
          description: CPUBaseline limits the CPU to x86-64-v2, x86-64-v3 or x86-64-v4, so that a snapshot runs on any such CPU of the same vendor. By default the guest has what the host has.
          type: string
        cpus:
          description: default 2
          type: integer
        disk_bytes:
          description: default 16 GiB; rounded up to 2 MiB
          type: integer
        docker:
          description: Docker runs the image's dockerd. Create, and Start after a Stop, return once it answers.
          type: boolean
        egress:
          description: Egress is "any" (the public internet) or "deny". The default is "any", or "deny" if EgressAllow has entries.
          type: string
        egress_allow:
          description: NAME, *.NAME, address or CIDR, each with an optional :PORT
          items:
            type: string
          type: array
        env:
          description: KEY=VALUE, for every command
          items:
            type: string
          type: array
        exclude:
          description: Exclude has patterns, in the syntax of .gitignore, for what stays out of each Copy's Dir and of every Sync.
          items:
            type: string
          type: array
        host_ports:
          description: loopback ports that the guest reaches at host.kosa8.internal
          items:
            type: integer
          type: array
        image:
          description: A registry reference, a stored image's digest, or builtin. With exec and explore, commands run in a new container from it.
          type: string
        memory_bytes:
          description: default 2 GiB; rounded up to 2 MiB
          type: integer
        name:
          description: by default one is generated
          type: string
        ports:
          description: guest ports to publish
          items:
            $ref: '#/components/schemas/Port'
          type: array
        registry:
          $ref: '#/components/schemas/RegistryOptions'
        secrets:
          description: Secrets names those that the sandbox and its forks may use. Each is a variable that holds a placeholder.
          items:
            type: string
          type: array
        ttl_ms:
          description: remove the sandbox after this long
          type: number
        user:
          description: NAME or UID, with an optional :GROUP, in place of the image's
          type: string
        workspace:
          description: Workspace is a second path for /workspace in the main container, and where its commands start.
          type: string
      type: object
    DelegateRequest:
      description: DelegateRequest describes an exploration that runs elsewhere.
      properties:
        any_score:
          description: AnyScore is RequireOK, and lets such a branch win with a score of 0 or less.
          type: boolean
        candidates:
          items:
            $ref: '#/components/schemas/Candidate'
          type: array
        detached:
          description: the job outlasts a restart of the daemon
          type: boolean
        dir:
          type: string
        env:
          items:
            type: string
          type: array
        first_success:
          description: FirstSuccess stops the other branches once one is ok and could win.
          type: boolean
        image:
          description: A registry reference, a stored image's digest, or builtin. With exec and explore, commands run in a new container from it.
          type: string
        keep:
          description: Keep is the name, label or 1-based index of the branch to keep instead of the winner. If it matches nothing, all are kept.
          type: string
        keep_all:
          type: boolean
        logs:
          description: 'streams only: send each branch''s whole output and patch'
          type: boolean
        max_concurrency:
          description: MaxConcurrency limits how many branches run or are scored at once; 0 is all. The others wait, paused.
          type: integer
        promote:
          description: Promote checkpoints the parent, and then puts the winner in its place, under its name and ports.
          type: boolean
        registry:
          $ref: '#/components/schemas/RegistryOptions'
        require_ok:
          description: RequireOK lets only a branch win that is ok and has no Cause, whatever the others score.
          type: boolean
        score_callback:
          description: 'streams only: the client scores each branch'
          type: boolean
        score_command:
          description: ScoreCommand runs in each branch that is ok. The last line that it prints is the score.
          type: string
        timeout_ms:
          description: for each body and each scorer; default 2 minutes
          type: number
        ttl_ms:
          description: of the branches that are kept
          type: number
      type: object
    Delegation:
      description: ""
      properties:
        earlier:
          items:
            type: string
          type: array
        image:
          type: string
        job:
          $ref: '#/components/schemas/Job'
        keep:
          items:
            type: integer
          type: array
        keep_best:
          type: boolean
        resident_bytes:
          type: integer
      required:
        - job
        - keep_best
        - resident_bytes
      type: object
    Details:
      description: Details describe a sandbox in full.
      properties:
        ancestor:
          description: the nearest that exists, once the parent is gone
          type: string
        checkpoints:
          items:
            $ref: '#/components/schemas/Checkpoint'
          type: array
        console:
          description: the end of the guest kernel's output
          type: string
        copied_from:
          description: the host folder that Sync reads by default
          type: string
        cpu_baseline:
          type: string
        cpus:
          type: integer
        created:
          format: date-time
          type: string
        disk_bytes:
          type: integer
        egress:
          type: string
        egress_allow:
          items:
            type: string
          type: array
        env:
          items:
            type: string
          type: array
        exclude:
          description: what Sync leaves out
          items:
            type: string
          type: array
        expires:
          format: date-time
          type: string
        generation:
          description: how many forks, rewinds and restores lie behind it
          type: integer
        host_ports:
          items:
            type: integer
          type: array
        id:
          type: string
        image:
          type: string
        ip:
          type: string
        job:
          description: the explore that forked it
          type: string
        label:
          description: of the candidate that it was forked for
          type: string
        memory_bytes:
          type: integer
        name:
          type: string
        parent:
          description: the name of the sandbox it was forked from, while that exists
          type: string
        ports:
          items:
            $ref: '#/components/schemas/Port'
          type: array
        reason:
          description: why it failed, or stopped unasked
          type: string
        refusals:
          description: newest last
          items:
            $ref: '#/components/schemas/Refusal'
          type: array
        secrets:
          description: the names of those that it was granted
          items:
            type: string
          type: array
        state:
          type: string
        usage:
          $ref: '#/components/schemas/Usage'
      required:
        - id
        - name
        - state
        - parent
        - image
        - ip
        - cpus
        - memory_bytes
        - disk_bytes
        - generation
        - created
        - ports
        - env
        - egress
        - egress_allow
        - host_ports
        - refusals
        - usage
        - checkpoints
        - console
      type: object
    DiffOptions:
      description: DiffOptions configure Diff, Patch and ExportChanges.
      properties:
        all:
          description: include what .gitignore ignores
          type: boolean
      type: object
    Edit:
      description: Edit replaces exact text in a file. In a file whose lines all end in CRLF, LF stands for that.
      properties:
        all:
          type: boolean
        new:
          type: string
        old:
          description: must be there exactly once, unless All is set
          type: string
        path:
          type: string
      type: object
    Ending:
      description: ""
      properties:
        abandon:
          type: boolean
        failure:
          type: string
        warnings:
          items:
            type: string
          type: array
      type: object
    ExecRequest:
      description: ExecRequest is a command to run.
      properties:
        args:
          items:
            type: string
          type: array
        container:
          description: Container is the id of the container to run in. The default is the main one.
          type: string
        detach:
          description: Detach returns once the command has started. With Image its output goes to Logs; otherwise it is a job.
          type: boolean
        dir:
          description: default /workspace, or the image's WorkingDir if nothing was copied there
          type: string
        env:
          description: KEY=VALUE, added to the image's and the sandbox's
          items:
            type: string
          type: array
        image:
          description: A registry reference, a stored image's digest, or builtin. With exec and explore, commands run in a new container from it.
          type: string
        registry:
          $ref: '#/components/schemas/RegistryOptions'
        stdin:
          description: 'streams only: the input is the command''s stdin'
          type: boolean
        terminal:
          $ref: '#/components/schemas/TerminalSize'
          description: run on a terminal, with all output on Stdout
        timeout_ms:
          description: kill the process tree after this long
          type: number
        user:
          description: NAME or UID, with an optional :GROUP; default the image's
          type: string
      type: object
    ExecResult:
      description: ExecResult says how a command ended. Only a plain call has its output here.
      properties:
        duration_ms:
          type: number
        error:
          description: why it could not start; also written to Stderr
          type: string
        exit_code:
          description: Code is the command's status, or as in a shell 124 (timed out), 126 or 127 (not started) or 128 plus a signal.
          type: integer
        id:
          description: of a detached container
          type: string
        job:
          description: the id of a detached command's job
          type: string
        refused:
          description: Refused names the traffic that the sandbox's egress rules stopped while the command ran.
          type: string
        stderr:
          type: string
        stdout:
          description: the last 1 MiB, as text
          type: string
        timed_out:
          type: boolean
        truncated:
          type: boolean
        warning:
          description: 'Warning says what Code cannot: the main container ended or was restarted, or memory or the host''s disk ran out.'
          type: string
      required:
        - exit_code
        - timed_out
        - duration_ms
      type: object
    Exit:
      description: Exit says how a command ended.
      properties:
        duration_ms:
          type: number
        error:
          description: why it could not start; also written to Stderr
          type: string
        exit_code:
          description: Code is the command's status, or as in a shell 124 (timed out), 126 or 127 (not started) or 128 plus a signal.
          type: integer
        id:
          description: of a detached container
          type: string
        job:
          description: the id of a detached command's job
          type: string
        refused:
          description: Refused names the traffic that the sandbox's egress rules stopped while the command ran.
          type: string
        timed_out:
          type: boolean
        warning:
          description: 'Warning says what Code cannot: the main container ended or was restarted, or memory or the host''s disk ran out.'
          type: string
      required:
        - exit_code
        - timed_out
        - duration_ms
      type: object
    ExploreEvent:
      description: ExploreEvent reports progress.
      properties:
        branch:
          type: string
        branches:
          description: with forked, in the candidates' order
          items:
            type: string
          type: array
        fork_ms:
          description: with forked
          type: number
        index:
          description: 1-based
          type: integer
        job:
          description: with forked
          type: string
        kind:
          description: forked, and then for each branch started, scoring and finished
          type: string
        outcome:
          $ref: '#/components/schemas/Outcome'
          description: with finished
      required:
        - kind
      type: object
    ExploreRequest:
      description: ExploreRequest describes an exploration.
      properties:
        any_score:
          description: AnyScore is RequireOK, and lets such a branch win with a score of 0 or less.
          type: boolean
        candidates:
          items:
            $ref: '#/components/schemas/Candidate'
          type: array
        dir:
          type: string
        env:
          items:
            type: string
          type: array
        first_success:
          description: FirstSuccess stops the other branches once one is ok and could win.
          type: boolean
        image:
          description: A registry reference, a stored image's digest, or builtin. With exec and explore, commands run in a new container from it.
          type: string
        keep:
          description: Keep is the name, label or 1-based index of the branch to keep instead of the winner. If it matches nothing, all are kept.
          type: string
        keep_all:
          type: boolean
        logs:
          description: 'streams only: send each branch''s whole output and patch'
          type: boolean
        max_concurrency:
          description: MaxConcurrency limits how many branches run or are scored at once; 0 is all. The others wait, paused.
          type: integer
        promote:
          description: Promote checkpoints the parent, and then puts the winner in its place, under its name and ports.
          type: boolean
        registry:
          $ref: '#/components/schemas/RegistryOptions'
        require_ok:
          description: RequireOK lets only a branch win that is ok and has no Cause, whatever the others score.
          type: boolean
        score_callback:
          description: 'streams only: the client scores each branch'
          type: boolean
        score_command:
          description: ScoreCommand runs in each branch that is ok. The last line that it prints is the score.
          type: string
        timeout_ms:
          description: for each body and each scorer; default 2 minutes
          type: number
        ttl_ms:
          description: of the branches that are kept
          type: number
      type: object
    ExploreResult:
      description: ExploreResult is what Explore found.
      properties:
        branches:
          description: best first
          items:
            $ref: '#/components/schemas/Outcome'
          type: array
        checkpoint:
          description: Checkpoint is the id of the checkpoint that undoes the promotion.
          type: string
        fork_ms:
          type: number
        job:
          description: the id under which the result, output and patches are kept
          type: string
        parent:
          type: string
        promoted:
          description: false, with a warning and the winner kept, if promotion failed
          type: boolean
        warnings:
          items:
            type: string
          type: array
        winner:
          anyOf:
            - type: string
            - type: "null"
          description: its name, which after a promotion is the parent's; nil if there is none
      required:
        - parent
        - fork_ms
        - winner
        - promoted
        - branches
        - warnings
      type: object
    Failure:
      description: Failure is the body of every error.
      properties:
        error:
          $ref: '#/components/schemas/Cause'
      required:
        - error
      type: object
    File:
      description: File is a file to write, as WriteFile does.
      properties:
        data:
          contentEncoding: base64
          type: string
        mode:
          minimum: 0
          type: integer
        path:
          type: string
      type: object
    FileChange:
      description: FileChange is a file that differs, and by how much.
      properties:
        binary:
          description: or over 8 MiB; its lines are not counted
          type: boolean
        change:
          description: added, modified or deleted
          type: string
        lines_added:
          type: integer
        lines_removed:
          type: integer
        path:
          type: string
      required:
        - path
        - change
        - lines_added
        - lines_removed
        - binary
      type: object
    FileInfo:
      description: FileInfo describes a file in a sandbox.
      properties:
        is_dir:
          type: boolean
        mode:
          minimum: 0
          type: integer
        modified:
          format: date-time
          type: string
        size:
          type: integer
      required:
        - size
        - mode
        - is_dir
        - modified
      type: object
    ForkRequest:
      description: ForkRequest configures a fork.
      properties:
        count:
          description: at most 256
          type: integer
        prefix:
          description: names the children Prefix1, Prefix2...; default PARENT-fork-N
          type: string
        ttl_ms:
          description: by default the children get the parent's deadline
          type: number
      type: object
    ForkResult:
      description: ForkResult describes a fork.
      properties:
        duration_ms:
          description: until every child took commands
          type: number
        parent:
          type: string
        pause_ms:
          description: how long the parent's workloads were held
          type: number
        sandboxes:
          items:
            $ref: '#/components/schemas/Child'
          type: array
        warning:
          type: string
      required:
        - parent
        - pause_ms
        - duration_ms
        - sandboxes
      type: object
    HandoverRequest:
      description: HandoverRequest asks for a sandbox's files, each with what a host folder last had of it.
      properties:
        all:
          type: boolean
        expect:
          type: string
        folder:
          description: absolute and without links; it is only a name to the daemon
          type: string
        paths:
          items:
            type: string
          type: array
        scope:
          description: changed (the default), wanted or everything
          type: string
      type: object
    Image:
      description: Image describes an image that has been converted for use in sandboxes.
      properties:
        created:
          description: when it was stored
          format: date-time
          type: string
        digest:
          description: of the converted image; it can be given wherever a reference can
          type: string
        refs:
          items:
            type: string
          type: array
        size_bytes:
          type: integer
      required:
        - refs
        - digest
        - size_bytes
        - created
      type: object
    IndexRequest:
      description: IndexRequest names a branch of a job.
      properties:
        index:
          description: from 1
          type: integer
      type: object
    Info:
      description: Info describes a sandbox briefly.
      properties:
        ancestor:
          description: the nearest that exists, once the parent is gone
          type: string
        cpu_baseline:
          type: string
        cpus:
          type: integer
        created:
          format: date-time
          type: string
        disk_bytes:
          type: integer
        expires:
          format: date-time
          type: string
        generation:
          description: how many forks, rewinds and restores lie behind it
          type: integer
        id:
          type: string
        image:
          type: string
        ip:
          type: string
        job:
          description: the explore that forked it
          type: string
        label:
          description: of the candidate that it was forked for
          type: string
        memory_bytes:
          type: integer
        name:
          type: string
        parent:
          description: the name of the sandbox it was forked from, while that exists
          type: string
        ports:
          items:
            $ref: '#/components/schemas/Port'
          type: array
        reason:
          description: why it failed, or stopped unasked
          type: string
        state:
          type: string
      required:
        - id
        - name
        - state
        - parent
        - image
        - ip
        - cpus
        - memory_bytes
        - disk_bytes
        - generation
        - created
        - ports
      type: object
    Job:
      description: A Job is an explore or a detached command, with what came of it. Its text may come from a guest, and is not escaped.
      properties:
        branches:
          description: an explore's, in the candidates' order
          items:
            $ref: '#/components/schemas/JobBranch'
          type: array
        command:
          description: a command's first 200 characters
          type: string
        created:
          format: date-time
          type: string
        delegated:
          description: Delegated marks an explore whose branches run on other hosts, as on a cluster.
          type: boolean
        detached:
          type: boolean
        error:
          description: what was lost, or why there is no result
          type: string
        exit:
          $ref: '#/components/schemas/Exit'
          description: if it has ended by itself
        finished:
          format: date-time
          type: string
        id:
          type: string
        kind:
          description: explore or command
          type: string
        last_line:
          description: of its output
          type: string
        promote:
          description: as asked for
          type: boolean
        result:
          $ref: '#/components/schemas/ExploreResult'
          description: once it has ended; a list of jobs leaves it out
        sandbox:
          description: its name when the job began
          type: string
        state:
          description: running, done, canceled or lost
          type: string
      required:
        - id
        - kind
        - sandbox
        - detached
        - state
        - created
      type: object
    JobBranch:
      description: A JobBranch says how far one branch of an explore has come.
      properties:
        finished:
          format: date-time
          type: string
        index:
          description: from 1
          type: integer
        keep:
          description: it was asked to stay, whoever wins
          type: boolean
        label:
          type: string
        last_line:
          type: string
        name:
          type: string
        node:
          description: as in Outcome
          type: string
        started:
          format: date-time
          type: string
        state:
          description: waiting, running, scoring or finished
          type: string
        variant:
          description: the command's first 200 characters
          type: string
        verdict:
          description: 'once finished: ok, failed, timeout, stopped, canceled or lost'
          type: string
      required:
        - index
        - name
        - label
        - variant
        - state
        - last_line
      type: object
    JobLogOptions:
      description: JobLogOptions say which output of a job to send, and where.
      properties:
        branch:
          description: 'of an explore: a name, label or index'
          type: string
        follow:
          description: go on until the command ends
          type: boolean
      type: object
    KillRequest:
      description: KillRequest signals a container.
      properties:
        id:
          type: string
        signal:
          description: in Linux's numbering; default SIGKILL
          type: integer
      type: object
    LogHeader:
      description: LogHeader is the first line of a frame that holds part of a branch's log.
      properties:
        branch:
          type: string
        end:
          description: this is the log's last frame
          type: boolean
        stream:
          description: stdout, stderr or patch
          type: string
      required:
        - branch
        - stream
        - end
      type: object
    Login:
      description: Login is a registry's credentials. It is never stored, logged or sent to a guest.
      properties:
        authorities:
          description: Authorities are trusted besides the system's. Certificate is the client's, followed by its key. Both are PEM.
          type: string
        certificate:
          type: string
        identity_token:
          type: string
        password:
          type: string
        registry_token:
          type: string
        username:
          type: string
      type: object
    LogsRequest:
      description: LogsRequest names a detached container.
      properties:
        follow:
          description: go on until the container ends
          type: boolean
        id:
          type: string
      type: object
    NameRequest:
      description: NameRequest gives a new name.
      properties:
        name:
          type: string
      type: object
    None:
      description: None is an empty request or result.
      type: object
    Origin:
      description: Origin says where a sandbox's copied folder came from.
      properties:
        applies:
          description: how often its line of sandboxes has changed the folder that was asked about
          type: integer
        dir:
          description: empty if that is not known
          type: string
        exclude:
          items:
            type: string
          type: array
      required:
        - dir
        - exclude
        - applies
      type: object
    OriginRequest:
      description: OriginRequest names a folder of the client's.
      properties:
        folder:
          description: whose applies are counted; default the one that was copied
          type: string
      type: object
    Outcome:
      description: Outcome is how one branch did. Its text comes from the guest, and is not escaped.
      properties:
        cause:
          description: 'Cause sorts what went wrong, if more is known than an exit code: not_started, canceled, lost, crashed, container_lost, host_disk_full, out_of_memory, scorer_failed, or exec_failed for a function that returned a failed command''s result. A branch with one of the first six is not ok, is not scored, and cannot win.'
          type: string
        duration_ms:
          description: of the body alone
          type: number
        error:
          description: why the body or the scorer failed, other than by an exit code
          type: string
        exit_code:
          anyOf:
            - type: integer
            - type: "null"
          description: nil for a function, or a command that did not end
        files_changed:
          description: FilesChanged has up to 200 of the files changed since the fork, with those that git ignores last. Paths under /workspace are relative to it.
          items:
            $ref: '#/components/schemas/Change'
          type: array
        files_truncated:
          type: boolean
        index:
          description: the candidate's place, from 1
          type: integer
        kept:
          type: boolean
        label:
          type: string
        lines_added:
          anyOf:
            - type: integer
            - type: "null"
          description: 'LinesAdded and LinesRemoved count the branch''s own changes to the copied folder, without what git ignores. They are nil if that cannot be told: the parent is paused or has changed those files, or they exceed 64 MiB.'
        lines_removed:
          anyOf:
            - type: integer
            - type: "null"
        name:
          type: string
        node:
          description: 'Node is the host that it ran on, if its explore was spread over a cluster. Runs is then how often it was started: more than once if a pod ended under it. The outcome is that of one run.'
          type: string
        ok:
          description: the body completed and, if it was a command, exited with 0
          type: boolean
        output:
          description: the last 4 KiB of both streams together
          type: string
        runs:
          type: integer
        score:
          type: number
        stderr_tail:
          type: string
        stdout_tail:
          type: string
        timed_out:
          type: boolean
        traceback:
          description: of a function or scorer that panicked or raised
          type: string
        value:
          description: what a function returned
          type:
            - "null"
            - boolean
            - number
            - string
            - array
            - object
        variant:
          description: the command; empty for a function
          type: string
        warning:
          description: why the branch may be worse than OK and Score say
          type: string
      required:
        - index
        - name
        - label
        - variant
        - ok
        - score
        - exit_code
        - timed_out
        - duration_ms
        - value
        - error
        - output
        - stdout_tail
        - stderr_tail
        - files_changed
        - files_truncated
        - lines_added
        - lines_removed
        - kept
      type: object
    PathRequest:
      description: PathRequest names a file or folder in the guest.
      properties:
        path:
          description: a relative one is under /workspace
          type: string
      type: object
    Port:
      description: Port leads from a TCP port on the host's loopback address to one in the guest.
      properties:
        guest:
          type: integer
        host:
          description: 0 asks for any free port
          type: integer
      type: object
    Progress:
      description: Progress reports on one part of a transfer.
      properties:
        done:
          type: integer
        id:
          description: a layer's digest, a snapshot's name, or a folder
          type: string
        stage:
          description: downloading, converting, uploading, copying or done
          type: string
        total:
          description: bytes; 0 while unknown
          type: integer
      required:
        - id
        - stage
        - done
        - total
      type: object
    PruneOptions:
      description: PruneOptions configure Prune.
      properties:
        all:
          description: also remove stopped and failed sandboxes, with their disks and checkpoints
          type: boolean
      type: object
    PruneResult:
      description: PruneResult says what Prune removed.
      properties:
        freed_bytes:
          type: integer
        images:
          items:
            type: string
          type: array
        sandboxes:
          items:
            type: string
          type: array
      required:
        - sandboxes
        - images
        - freed_bytes
      type: object
    RefRequest:
      description: RefRequest names an image.
      properties:
        ref:
          type: string
      type: object
    Refusal:
      description: Refusal is traffic that the egress rules stopped.
      properties:
        count:
          type: integer
        last:
          format: date-time
          type: string
        name:
          description: the name that led to Target, if known
          type: string
        protocol:
          description: tcp, udp or dns
          type: string
        reason:
          type: string
        target:
          type: string
      required:
        - protocol
        - target
        - reason
        - count
        - last
      type: object
    RegistryOptions:
      description: RegistryOptions configure a transfer of an image or snapshot. The zero value is valid.
      properties:
        keep_pulling:
          description: KeepPulling lets an image's pull go on when the call that needs it gives up. A later such call joins it.
          type: boolean
        login:
          $ref: '#/components/schemas/Login'
          description: By default the registry is asked anonymously.
        public_only:
          description: PublicOnly is for a reference from someone who is not trusted with this host. The transfer then reaches no address that is closed to guests, whatever names and redirects lead to.
          type: boolean
      type: object
    RegistryRequest:
      description: RegistryRequest names something in a registry.
      properties:
        ref:
          type: string
        registry:
          $ref: '#/components/schemas/RegistryOptions'
      type: object
    Reply:
      description: Reply answers a Callback.
      properties:
        error:
          description: the function failed
          type: string
        exit_code:
          description: if a candidate returned a command's result
          type: integer
        id:
          type: integer
        score:
          type: number
        traceback:
          description: with error
          type: string
        value:
          description: of a candidate
          type:
            - "null"
            - boolean
            - number
            - string
            - array
            - object
      type: object
    Report:
      description: ""
      properties:
        fork_ms:
          type: number
        outcome:
          $ref: '#/components/schemas/Outcome'
        ran:
          type: boolean
        scored:
          type: boolean
        scorer_failed:
          type: boolean
        warnings:
          items:
            type: string
          type: array
      type: object
    RestoreRequest:
      description: RestoreRequest describes a sandbox to make from a snapshot.
      properties:
        egress:
          description: Egress and EgressAllow are as in Config. If either is set, they take the place of the snapshot's.
          type: string
        egress_allow:
          items:
            type: string
          type: array
        host_ports:
          description: as in Config; added to the snapshot's own
          items:
            type: integer
          type: array
        name:
          description: by default one is generated
          type: string
        secrets:
          description: added to the snapshot's own; an imported one has none
          items:
            type: string
          type: array
        ttl_ms:
          type: number
      type: object
    RewindRequest:
      description: RewindRequest names a checkpoint.
      properties:
        to:
          description: an id or label; default the latest
          type: string
      type: object
    Secret:
      description: Secret describes a value that stays on the host, and that the gateway puts into requests to its hosts.
      properties:
        hosts:
          description: each HOST:PORT
          items:
            type: string
          type: array
        name:
          type: string
        updated:
          format: date-time
          type: string
      required:
        - name
        - hosts
        - updated
      type: object
    SecretRequest:
      description: SecretRequest gives a secret its value.
      properties:
        hosts:
          description: each HOST or HOST:PORT; by default those that it had
          items:
            type: string
          type: array
        value:
          type: string
      type: object
    Signal:
      description: Signal is sent to a command and its descendants.
      properties:
        signal:
          description: in Linux's numbering
          type: integer
      type: object
    SinceRequest:
      description: SinceRequest names an earlier job, whose snapshot the client has sent.
      properties:
        since:
          type: string
      type: object
    Snapshot:
      description: Snapshot describes a stored sandbox, which depends on nothing else and can be carried to another host.
      properties:
        cpus:
          type: integer
        created:
          format: date-time
          type: string
        error:
          description: why it can only be removed
          type: string
        image:
          type: string
        memory_bytes:
          type: integer
        name:
          type: string
        size_bytes:
          description: of its memory, disk and images, before sharing and compression
          type: integer
        stored_bytes:
          description: what it added to the store
          type: integer
        warning:
          description: as in ForkResult
          type: string
      required:
        - name
        - image
        - created
        - cpus
        - memory_bytes
        - size_bytes
        - stored_bytes
      type: object
    Started:
      description: ""
      properties:
        indexes:
          items:
            type: integer
          type: array
        node:
          type: string
      type: object
    Status:
      description: Status describes the daemon.
      properties:
        api:
          description: the newest API version that it serves
          type: integer
        arch:
          description: 'of its host and guests: amd64 or arm64'
          type: string
        home:
          type: string
        lab:
          description: it runs under kosa8-lab
          type: boolean
        landlock:
          description: the version of Landlock that keeps it to its home
          type: integer
        listen:
          description: its TCP address, in the form of KOSA8_HOST
          type: string
        pid:
          type: integer
        running:
          type: boolean
        sandboxes:
          type: integer
        seccomp:
          description: its system calls are filtered
          type: boolean
        started:
          format: date-time
          type: string
        version:
          description: its release
          type: string
      required:
        - running
        - pid
        - version
        - api
        - arch
        - home
        - sandboxes
      type: object
    SurveyRequest:
      description: SurveyRequest describes the client's folder.
      properties:
        fingerprint:
          description: no files are listed if the last sync had the same
          type: string
      type: object
    TTLRequest:
      description: TTLRequest sets a deadline.
      properties:
        ttl_ms:
          description: from now; 0 is never
          type: number
      type: object
    TerminalSize:
      description: TerminalSize is in characters.
      properties:
        cols:
          type: integer
        rows:
          type: integer
      type: object
    UpdateRequest:
      description: UpdateRequest goes with the changes that a sync sends.
      properties:
        exclude:
          description: patterns to add to the sandbox's
          items:
            type: string
          type: array
        folder:
          description: becomes the sandbox's origin, if it has none
          type: string
      type: object
    Usage:
      description: Usage is the host memory that a sandbox's RAM takes.
      properties:
        page_table_bytes:
          type: integer
        private_bytes:
          type: integer
        shared_bytes:
          description: with forks, checkpoints or a template
          type: integer
      required:
        - shared_bytes
        - private_bytes
        - page_table_bytes
      type: object
    WriteRequest:
      description: WriteRequest names a file to write in the guest.
      properties:
        mode:
          description: by default the old mode, or else 0644
          minimum: 0
          type: integer
        path:
          description: a relative one is under /workspace
          type: string
      type: object
  securitySchemes:
    token:
      description: Needed on TCP, and not on the socket
      scheme: bearer
      type: http
