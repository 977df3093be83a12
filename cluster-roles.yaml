# The IAM roles of the cluster in cluster.yaml, as a CloudFormation template. docs/clusters.md has the command.
# Ray's default role will not do: it may neither give a worker a role nor look up the latest image.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the head and the workers of a runsleuth cluster

Parameters:
  Bucket:
    Type: String
    Description: The name of the existing S3 bucket that runs and sweeps are written to
    AllowedPattern: "[a-z0-9.-]{3,63}"

Resources:
  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: BucketAccess}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns:
        - {Ref: BucketAccess}
        - arn:aws:iam::aws:policy/AmazonEC2FullAccess # as in Ray's default role
      Policies:
        - PolicyName: launch-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: arn:aws:ssm:*::parameter/aws/service/*

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: runsleuth-worker
      Roles: [{Ref: WorkerRole}]

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: runsleuth-head
      Roles: [{Ref: HeadRole}]
